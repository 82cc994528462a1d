# Fashion-MNIST in a few minutes on two cores: a small network, Muon, and the paper's erasing
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: swift
    arch_options: {fine: true, flat: true, mirror: true}  # mirror requires data.flip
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
    padding: 1
    flip: true
    erasing:
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.4], aspect: [0.3, 3.33], fill: noise, placement: paper}
trainer:
  max_epochs: 20
