"""Mask files, and the mapping from their values to class indices."""
