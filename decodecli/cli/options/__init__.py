"""Options that several commands share. A file for each group."""
