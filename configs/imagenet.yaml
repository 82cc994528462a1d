# The Random Erasing paper's settings for ImageNet: ResNet-50 (or resnet34, resnet101), 100 epochs
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: resnet50
    optimizer: sgd
    lr: 0.1
    momentum: 0.9
    weight_decay: 1.0e-4
    label_smoothing: 0.1
    schedule: steps
    milestones: [0.3, 0.6, 0.9]  # every 30 epochs
data:
  class_path: erasing_app.datamodules.ImageNet
  init_args:
    batch_size: 256
    package_size: 256
    crop: 0.875  # the center 224 of 256
    smallest_crop: 0.08
    flip: true
    erasing:
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.4], aspect: [0.3, 3.33], fill: noise, placement: paper}
trainer:
  max_epochs: 100
