# MNIST in a couple of minutes on two cores: a small network, Muon, generation and selection
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: swift
    arch_options: {flat: true, trim: 2}
    optimizer: muon
    lr: 0.04
    aux_lr: 0.005
    momentum: 0.85
    weight_decay: 0.05
    label_smoothing: 0.1
    schedule: linear
    warmup: 0.03
data:
  class_path: erasing_app.datamodules.MNIST
  init_args:
    batch_size: 256
    package_size: 2048
    generation:
      class_path: erasing_app.Generation
      init_args: {alpha: 24.0, sigma: 4.0, translate: 2.0, scale: 0.1, rotate: 10.0, brightness: 0.0}
selection:
  class_path: erasing_app.HardSampleSelection
  init_args: {share: 0.25}
trainer:
  max_epochs: 6
