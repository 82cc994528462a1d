# Random Erasing, Table 6: Fast R-CNN on PASCAL VOC 2007's test set
base: -c voc
seeds: 1
metrics: [map]
grid:
  trained on:
    VOC07:
    VOC07+12: -c with/voc2012
  erasing:
    baseline: -c without/erasing
    IRE: -c with/ire
    ORE: -c with/ore
    I+ORE: -c with/i-ore
paper:
  VOC07: [69.1, 70.5, 71.0, 71.5]
  VOC07+12: [74.8, 75.6, 75.8, 76.2]
