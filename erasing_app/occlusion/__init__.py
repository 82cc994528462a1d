"""The evaluation of models under occlusion."""
