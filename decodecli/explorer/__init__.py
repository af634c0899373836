"""`decode explore`: a Textual application, built on the public API."""
