# Re-identification on DukeMTMC-reID
data:
  init_args:
    name: duke
