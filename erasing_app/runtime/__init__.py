"""Processes, devices, seeds, signals and start-up."""
