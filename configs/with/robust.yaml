# Training for unseen occluders: mixed shapes and fills, on the harder half of each package
data:
  init_args:
    erasing:
      class_path: erasing_app.RobustErasing
      init_args: {p: 0.6, area: [0.05, 0.6]}
selection:
  class_path: erasing_app.HardSampleSelection
  init_args: {share: 0.5}
