"""Transforms that occlude pixels."""
