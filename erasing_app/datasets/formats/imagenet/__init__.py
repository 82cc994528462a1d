"""ImageNet's layout and validation labels."""
