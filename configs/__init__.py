"""The presets. This directory is installed as `erasing_app.configs`."""
