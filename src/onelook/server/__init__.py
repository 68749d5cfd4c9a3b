"""The HTTP server. `app.py` puts `routes/` and `plumbing/` together, and `standalone.py` or `ray_app/` runs it."""
