"""Reading, merging, parsing and comparing the settings of presets, files and flags."""
