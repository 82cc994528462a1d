# Random Erasing, Table 3: the fill of the erased rectangle
base: -c cifar10 --model.arch preact-resnet-18
seeds: 5
metrics: [error]
grid:
  fill:
    none: -c without/erasing
    noise:
    mean: --data.erasing.fill [125,122,114]  # ImageNet's
    black: --data.erasing.fill 0
    white: --data.erasing.fill 255
paper: [5.17±0.18, 4.31±0.07, 4.35±0.12, 4.62±0.09, 4.85±0.13]
