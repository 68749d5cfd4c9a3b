"""One module for each protocol that the server speaks, and one for its status."""
