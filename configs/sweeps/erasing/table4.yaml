# Random Erasing, Table 4: comparison with pixel dropout and pixel noise
base: -c cifar10 --model.arch preact-resnet-18 -c without/erasing
seeds: 5
metrics: [error]
grid:
  method:
    baseline:
    erasing: -c with/erasing
    dropout 0.001: --data.erasing PixelDropout --data.erasing.rate 0.001
    dropout 0.005: --data.erasing PixelDropout --data.erasing.rate 0.005
    dropout 0.01: --data.erasing PixelDropout --data.erasing.rate 0.01
    dropout 0.05: --data.erasing PixelDropout --data.erasing.rate 0.05
    dropout 0.1: --data.erasing PixelDropout --data.erasing.rate 0.1
    noise 0.01: --data.erasing PixelNoise --data.erasing.rate 0.01
    noise 0.05: --data.erasing PixelNoise --data.erasing.rate 0.05
    noise 0.1: --data.erasing PixelNoise --data.erasing.rate 0.1
    noise 0.2: --data.erasing PixelNoise --data.erasing.rate 0.2
    noise 0.4: --data.erasing PixelNoise --data.erasing.rate 0.4
paper: [5.17±0.18, 4.31±0.07, 5.37, 5.48, 5.89, 6.23, 6.38, 5.38, 5.79, 6.13, 6.25, 6.52]
