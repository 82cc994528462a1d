# Train only on the harder half of each package
selection:
  class_path: erasing_app.HardSampleSelection
  init_args: {share: 0.5}
