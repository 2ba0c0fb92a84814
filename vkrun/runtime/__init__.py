"""The one launch path: every front end's launch is checked here, and handed to a backend."""
