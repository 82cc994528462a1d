"""Plots, image grids and drawings."""
