"""One file for each command of `decode`."""
