# CIFAR-10 in about 20 minutes on two cores with native bf16: few wide convolutions of whitened patches, and Muon
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: brisk
    arch_options: {mirror: true}  # mirror requires data.flip
    optimizer: muon
    lr: 0.12
    aux_lr: 0.02
    momentum: 0.7
    weight_decay: 0.03
    label_smoothing: 0.2
    schedule: linear
    warmup: 0.03
data:
  class_path: erasing_app.datamodules.CIFAR10
  init_args:
    batch_size: 384
    padding: 3
    flip: alternate
trainer:
  max_epochs: 22
