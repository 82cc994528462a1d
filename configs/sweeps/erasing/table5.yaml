# Random Erasing, Table 5: flipping, cropping and erasing, alone and together
base: -c cifar10 --model.arch preact-resnet-18
seeds: 5
metrics: [error]
grid:
  augmentation:
    nothing: --data.flip false --data.padding 0 -c without/erasing
    flip: --data.padding 0 -c without/erasing
    crop: --data.flip false -c without/erasing
    erase: --data.flip false --data.padding 0
    flip+crop: -c without/erasing
    flip+erase: --data.padding 0
    crop+erase: --data.flip false
    all:
paper: [11.31, 8.30, 6.33, 10.13, 5.17, 7.19, 5.21, 4.31]
