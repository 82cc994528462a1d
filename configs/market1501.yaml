# The Random Erasing paper's settings for re-identification: IDE on ResNet-50, 50 epochs
model:
  class_path: erasing_app.tasks.ReIdentification
  init_args:
    method: ide
    arch: resnet50.tv_in1k
    pretrained: true
    optimizer: sgd
    lr: 0.1
    body_lr: 0.1
    momentum: 0.9
    nesterov: true
    weight_decay: 5.0e-4
    schedule: steps
    milestones: [0.8]  # epoch 40
data:
  class_path: erasing_app.datamodules.People
  init_args:
    size: [256, 128]
    batch_size: 256
    package_size: 256
    smallest_crop: 0.64
    flip: true
    erasing:
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.2], aspect: [0.3, 3.33], fill: noise, placement: paper}
trainer:
  max_epochs: 50
