# Random Erasing, Table 7: three re-identification methods on four datasets
base: -c market1501
seeds: 1
metrics: [rank1, map]
grid:
  data:
    Market-1501: --data.name market1501
    DukeMTMC-reID: -c with/duke
    CUHK03 labeled: -c with/cuhk03-labeled
    CUHK03 detected: -c with/cuhk03-detected
  method:
    IDE R18: -c with/ide --model.arch resnet18.tv_in1k
    IDE R34: -c with/ide --model.arch resnet34.tv_in1k
    IDE R50: -c with/ide --model.arch resnet50.tv_in1k
    TriNet R18: -c with/trinet --model.arch resnet18.tv_in1k
    TriNet R34: -c with/trinet --model.arch resnet34.tv_in1k
    TriNet R50: -c with/trinet --model.arch resnet50.tv_in1k
    SVDNet R50: -c with/svdnet --model.arch resnet50.tv_in1k
  arm:
    baseline: -c without/erasing
    erasing:
paper:
  Market-1501:
    IDE R18: [79.87/57.37, 82.36/62.06]
    IDE R34: [82.93/62.34, 84.80/65.68]
    IDE R50: [83.14/63.56, 85.24/68.28]
    TriNet R18: [77.32/58.43, 79.84/61.68]
    TriNet R34: [80.73/62.65, 83.11/65.98]
    TriNet R50: [82.60/65.79, 83.94/68.67]
    SVDNet R50: [84.41/65.60, 87.08/71.31]
  DukeMTMC-reID:
    IDE R18: [67.73/46.87, 70.60/51.41]
    IDE R34: [71.63/49.71, 73.56/54.46]
    IDE R50: [71.99/51.29, 74.24/56.17]
    TriNet R18: [67.50/46.27, 71.81/51.84]
    TriNet R34: [72.04/51.56, 72.89/55.38]
    TriNet R50: [72.44/53.50, 72.98/56.60]
    SVDNet R50: [76.82/57.70, 79.31/62.44]
  CUHK03 labeled:
    IDE R18: [28.36/25.65, 36.07/32.58]
    IDE R34: [31.57/28.66, 40.29/35.50]
    IDE R50: [30.29/27.37, 41.46/36.77]
    TriNet R18: [43.00/39.16, 48.29/43.80]
    TriNet R34: [46.00/43.79, 53.07/48.80]
    TriNet R50: [49.86/46.74, 58.14/53.83]
    SVDNet R50: [42.21/38.73, 49.43/45.07]
  CUHK03 detected:
    IDE R18: [26.86/25.04, 34.21/31.20]
    IDE R34: [30.14/27.55, 36.36/33.46]
    IDE R50: [28.36/26.74, 38.50/34.75]
    TriNet R18: [40.50/37.36, 46.57/43.20]
    TriNet R34: [45.07/42.58, 53.21/48.03]
    TriNet R50: [50.50/46.47, 55.50/50.74]
    SVDNet R50: [41.85/38.24, 48.71/43.50]
