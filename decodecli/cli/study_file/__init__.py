"""Study files, which hold the options of `sweep` or `tune` under the flags' own names. See docs/study-files.md."""
