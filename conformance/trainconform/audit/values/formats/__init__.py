"""One reader per file format. Each turns bytes into the nodes in `tree`."""
