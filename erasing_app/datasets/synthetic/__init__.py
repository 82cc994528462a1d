"""Rendered and composited images."""
