"""Files of many requests, one a line: reading them, keeping the model busy, and output that can be resumed."""
