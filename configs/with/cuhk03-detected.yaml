# Re-identification on CUHK03-NP's detected boxes
data:
  init_args:
    name: cuhk03-detected
