"""Occluders: a shape that masks an exact fraction of an image, and a fill that replaces the masked pixels.

Each image has one RNG key, which determines all of its random values.
"""
