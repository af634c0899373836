"""`decode serve`: an OpenAI-compatible server, built on the public API."""
