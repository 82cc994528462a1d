# Re-identification on CUHK03-NP's labeled boxes
data:
  init_args:
    name: cuhk03-labeled
