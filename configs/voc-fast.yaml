# A detector for VOC or custom VOC XML files: Faster R-CNN on a pretrained ResNet-18
model:
  class_path: erasing_app.tasks.Detection
  init_args:
    detector: faster-rcnn
    arch: resnet18.tv_in1k
    pretrained: true
    freeze: 4
    optimizer: adamw
    lr: 5.0e-4
    body_lr: 0.2
    weight_decay: 0.05
    schedule: linear
    warmup: 0.05
data:
  class_path: erasing_app.datamodules.VOC
  init_args:
    shorter: 288
    size: 448
    batch_size: 4
    smallest_crop: 0.5
    flip: true
    erasing:
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.2], aspect: [0.3, 3.33], fill: noise, placement: paper, within: both}
trainer:
  max_epochs: 15
  check_val_every_n_epoch: 3
  log_every_n_steps: 10
