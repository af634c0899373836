"""The command line. `commands/` has the commands, `options/` their shared options, and the rest is plumbing."""
