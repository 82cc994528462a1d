# Fashion-MNIST in under a minute on one core, for robustness.py
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: swift
    arch_options: {width: 16, flat: true}
    optimizer: muon
    lr: 0.04
    aux_lr: 0.005
    momentum: 0.85
    weight_decay: 0.03
    label_smoothing: 0.1
    schedule: linear
    warmup: 0.03
data:
  class_path: erasing_app.datamodules.FashionMNIST
  init_args:
    batch_size: 256
    val_size: 10000
    padding: 1
    flip: true
trainer:
  max_epochs: 6
  check_val_every_n_epoch: 6
