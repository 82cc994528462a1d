# Shortens the CIFAR-10 tables: a small network passes 50 times over a tenth of the images, so that it can overfit
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: swift
    optimizer: muon
    lr: 0.04
    aux_lr: 0.005
    momentum: 0.85
    weight_decay: 0.05
    schedule: linear
    warmup: 0.03
data:
  init_args:
    batch_size: 250
    val_size: 45000
trainer:
  max_epochs: 50
  limit_val_batches: 0
