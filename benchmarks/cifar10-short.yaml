# CIFAR-10 in about a minute and a half on two cores, for robustness.py
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: swift
    arch_options: {width: 32, depth: 1, stages: 2}
    optimizer: muon
    lr: 0.04
    aux_lr: 0.005
    momentum: 0.85
    weight_decay: 0.05
    label_smoothing: 0.1
    schedule: linear
    warmup: 0.03
data:
  class_path: erasing_app.datamodules.CIFAR10
  init_args:
    batch_size: 256
    val_size: 5000
    padding: 2
    flip: true
trainer:
  max_epochs: 7
  check_val_every_n_epoch: 7
