"""Format-independent steps that build a `DatasetIndex`."""
