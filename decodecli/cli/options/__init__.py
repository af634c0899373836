"""Groups of options that several commands share, each with the code that interprets it."""
