# Random Erasing, Figure 3: error against the occluded fraction, and at 50%
base: -c cifar10 --model.arch preact-resnet-18
seeds: 5
metrics: [occluded_error]
occlusion: {occluder: rectangle-noise, level: 0.5}
grid:
  arm:
    baseline: -c without/erasing
    erasing:
paper: [75.04, 56.36]
