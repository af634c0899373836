"""Files that users hand us, as text and as rows."""
