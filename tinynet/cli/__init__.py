"""The `tinynet` command: `main` parses the arguments, `commands` does the work, and `files` reads and writes."""
