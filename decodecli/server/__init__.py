"""`decode serve`: OpenAI's API over the public one. Only `app` and `guard` know of HTTP."""
