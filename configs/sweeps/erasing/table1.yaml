# Random Erasing, Table 1: eight networks on three datasets
seeds: 5
metrics: [error]
grid:
  data:
    CIFAR-10: -c cifar10
    CIFAR-100: -c cifar100
    Fashion-MNIST: -c fashion-mnist
  network:
    ResNet-20: --model.arch resnet-20
    ResNet-32: --model.arch resnet-32
    ResNet-44: --model.arch resnet-44
    ResNet-56: --model.arch resnet-56
    ResNet-110: --model.arch resnet-110
    PreAct ResNet-18: --model.arch preact-resnet-18
    WRN-28-10: --model.arch wrn-28-10
    ResNeXt-29-8x64: --model.arch resnext-29-8x64
  arm:
    baseline: -c without/erasing
    erasing:
paper:
  CIFAR-10:
    ResNet-20: [7.21±0.17, 6.73±0.09]
    ResNet-32: [6.41±0.06, 5.66±0.10]
    ResNet-44: [5.53±0.08, 5.13±0.09]
    ResNet-56: [5.31±0.07, 4.89±0.07]
    ResNet-110: [5.10±0.07, 4.61±0.06]
    PreAct ResNet-18: [5.17±0.18, 4.31±0.07]
    WRN-28-10: [3.80±0.07, 3.08±0.05]
    ResNeXt-29-8x64: [3.54±0.04, 3.24±0.03]
  CIFAR-100:
    ResNet-20: [30.84±0.19, 29.97±0.11]
    ResNet-32: [28.50±0.37, 27.18±0.32]
    ResNet-44: [25.27±0.21, 24.29±0.16]
    ResNet-56: [24.82±0.27, 23.69±0.33]
    ResNet-110: [23.73±0.37, 22.10±0.41]
    PreAct ResNet-18: [24.50±0.29, 24.03±0.19]
    WRN-28-10: [18.49±0.11, 17.73±0.15]
    ResNeXt-29-8x64: [19.27±0.30, 18.84±0.18]
  Fashion-MNIST:  # on an early release, whose test images duplicated training images
    ResNet-20: [4.39±0.08, 4.02±0.07]
    ResNet-32: [4.16±0.13, 3.80±0.05]
    ResNet-44: [4.41±0.09, 4.01±0.14]
    ResNet-56: [4.39±0.10, 4.13±0.42]
    ResNet-110: [4.40±0.10, 4.01±0.13]
    PreAct ResNet-18: [4.31±0.06, 3.90±0.06]
    WRN-28-10: [4.01±0.10, 3.65±0.03]
    ResNeXt-29-8x64: [4.02±0.05, 3.79±0.06]
