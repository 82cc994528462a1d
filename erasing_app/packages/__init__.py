"""The loaders of training, evaluation and prediction batches, with their samplers."""
