"""Arguments in, text and progress out: one module a command."""
