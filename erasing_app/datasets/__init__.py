"""Dataset classes, readers of each annotation format, and synthetic data."""
