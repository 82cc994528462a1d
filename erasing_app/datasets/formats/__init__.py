"""One module or package for each annotation format."""
