"""Detection of near-duplicate images."""
