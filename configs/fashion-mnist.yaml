# The Random Erasing paper's settings for Fashion-MNIST: ResNet-20, 300 epochs
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: resnet-20
    optimizer: sgd
    lr: 0.1
    momentum: 0.9
    weight_decay: 5.0e-4
    schedule: steps
    milestones: [0.5, 0.75]  # epochs 150 and 225
data:
  class_path: erasing_app.datamodules.FashionMNIST
  init_args:
    batch_size: 128
    padding: 4
    flip: true
    mean: [0.1307]  # the authors' values
    std: [0.3081]
    erasing:
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.4], aspect: [0.3, 3.33], fill: noise, placement: paper}
trainer:
  max_epochs: 300
