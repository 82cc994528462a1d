# Re-identification within the hour on two cores: ResNet-18 with a BN neck, last stride 1, both losses and warm-up
model:
  class_path: erasing_app.tasks.ReIdentification
  init_args:
    method: bnneck
    arch: resnet18.tv_in1k
    pretrained: true
    last_stride: 1
    freeze: 2
    mirror: true
    margin: 0.3
    label_smoothing: 0.1
    optimizer: adamw
    lr: 3.0e-3
    body_lr: 0.25
    weight_decay: 0.05
    schedule: linear
    warmup: 0.05
data:
  class_path: erasing_app.datamodules.People
  init_args:
    size: [128, 64]
    batch_size: 64
    per_person: 4
    package_size: 256
    smallest_crop: 1.0
    padding: 4
    flip: true
    erasing:
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.2], aspect: [0.3, 3.33], fill: noise, placement: paper}
trainer:
  max_epochs: 20
  log_every_n_steps: 25
