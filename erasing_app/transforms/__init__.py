"""Random augmentations of image batches."""
