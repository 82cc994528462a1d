"""Sweeps: parsing a grid of settings, planning and executing its runs, and collecting their results."""
