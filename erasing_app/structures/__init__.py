"""The value types that all other packages share: batches, boxes and the dataset spec."""
