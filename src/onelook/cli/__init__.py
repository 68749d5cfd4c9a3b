"""Arguments in, text and progress out: one module for each command, and a few that they share."""
