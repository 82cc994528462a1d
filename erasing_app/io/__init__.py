"""File system access: atomic writes, directory listings, caches, downloads and the output guard."""
