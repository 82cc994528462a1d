"""The assignment of images to the training, validation and test splits."""
