# The Random Erasing paper's settings for detection: Fast R-CNN on VGG16 with selective search, 80,000 steps
model:
  class_path: erasing_app.tasks.Detection
  init_args:
    detector: fast-rcnn
    arch: vgg16.tv_in1k
    pretrained: true
    freeze: 2  # conv1 and conv2
    optimizer: sgd
    lr: 0.001
    momentum: 0.9
    weight_decay: 5.0e-4
    schedule: steps
    milestones: [0.75]  # step 60,000
data:
  class_path: erasing_app.datamodules.VOC
  init_args:
    shorter: 600
    size: 1000
    proposals: true
    batch_size: 2
    val_size: 0
    flip: true
    erasing:
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.2], aspect: [0.3, 3.33], fill: noise, placement: paper, within: both}
trainer:
  max_steps: 80000
  val_check_interval: 10000
  check_val_every_n_epoch: null
