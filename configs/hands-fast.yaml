# Counts the fingers in photographs after a few minutes on two cores, trained on rendered hands only
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: glance
    optimizer: muon
    lr: 0.08
    aux_lr: 0.02
    momentum: 0.85
    weight_decay: 0.015
    label_smoothing: 0.1
    schedule: linear
    warmup: 0.03
data:
  class_path: erasing_app.datamodules.Hands
  init_args:
    size: 64
    grey: false
    per_class: 3200
    test_per_class: 200
    val_size: 600
    camera: true
    fill: [0.5, 0.95]
    stretched: 0.3
    batch_size: 64
    generation:
      class_path: erasing_app.Generation
      init_args: {alpha: 60.0, sigma: 10.0, translate: 4.0, scale: 0.1, rotate: 10.0, brightness: 0.05}
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 3
