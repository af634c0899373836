"""Options in, exit status out. A file for each command."""
