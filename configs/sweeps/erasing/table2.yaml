# Random Erasing, Table 2: three ResNets on ImageNet
base: -c imagenet
seeds: 1
metrics: [error, top5_error]
grid:
  network:
    ResNet-34: --model.arch resnet34
    ResNet-50: --model.arch resnet50
    ResNet-101: --model.arch resnet101
  arm:
    baseline: -c without/erasing
    erasing:
paper:
  ResNet-34: [25.22/8.01, 24.89/7.71]
  ResNet-50: [23.39/6.89, 22.75/6.69]
  ResNet-101: [20.98/5.73, 20.43/5.30]
