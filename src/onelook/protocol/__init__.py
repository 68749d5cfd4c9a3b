"""Request and answer types, limits and errors."""
