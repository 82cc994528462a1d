# Custom images, one subdirectory per class: fine-tunes a pretrained MobileNetV3
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: mobilenetv3_large_100.ra_in1k
    pretrained: true
    freeze: 8  # the early layers cost the most and need to change the least
    optimizer: adamw
    lr: 3.0e-3
    body_lr: 0.1
    weight_decay: 0.01
    schedule: linear
    warmup: 0.05
    label_smoothing: 0.05
data:
  class_path: erasing_app.datamodules.Folder
  init_args:
    batch_size: 32
    smallest_crop: 0.5
    flip: true
    erasing:
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.4], aspect: [0.3, 3.33], fill: noise, placement: paper}
trainer:
  max_steps: 120
  val_check_interval: 120
  check_val_every_n_epoch: null  # count steps across epochs, which may be a few steps or thousands
  log_every_n_steps: 5
