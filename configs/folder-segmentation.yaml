# Custom images and masks: fine-tunes a pretrained MobileNetV3 with a lightweight decoder
model:
  class_path: erasing_app.tasks.Segmentation
  init_args:
    arch: mobilenetv3_large_100.ra_in1k
    pretrained: true
    freeze: 4
    loss: overlap
    optimizer: adamw
    lr: 0.02
    body_lr: 0.125
    weight_decay: 0.01
    schedule: linear
    warmup: 0.05
data:
  class_path: erasing_app.datamodules.FolderSegmentation
  init_args:
    batch_size: 8
    size: 288
    smallest_crop: 0.4
    flip: true
    erasing:  # smaller than the paper's, which would often occlude a whole object
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.15], aspect: [0.3, 3.33], fill: noise, placement: paper}
trainer:
  max_steps: 640
  val_check_interval: 320
  check_val_every_n_epoch: null  # count steps across epochs, which may be a few steps or thousands
  log_every_n_steps: 10
