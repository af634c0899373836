"""Reading users' files as text and as rows."""
