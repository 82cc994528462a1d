"""The PASCAL VOC annotation format."""
