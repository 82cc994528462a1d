"""The writers of `predict`, one for each task."""
