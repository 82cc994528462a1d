# Random Erasing, Figure 2: the probability, the maximum area and the aspect ratio, varied one at a time
base: -c cifar10 --model.arch preact-resnet-18
seeds: 5
metrics: [error]
grid:
  setting:
    baseline: -c without/erasing
    p 0.2: --data.erasing.p 0.2
    p 0.3: --data.erasing.p 0.3
    p 0.4: --data.erasing.p 0.4
    p 0.5: --data.erasing.p 0.5
    p 0.6: --data.erasing.p 0.6
    p 0.7: --data.erasing.p 0.7
    p 0.8: --data.erasing.p 0.8
    sh 0.2: --data.erasing.area [0.02,0.2]
    sh 0.3: --data.erasing.area [0.02,0.3]
    sh 0.4: --data.erasing.area [0.02,0.4]
    sh 0.5: --data.erasing.area [0.02,0.5]
    sh 0.6: --data.erasing.area [0.02,0.6]
    sh 0.7: --data.erasing.area [0.02,0.7]
    sh 0.8: --data.erasing.area [0.02,0.8]
    r1 0.1: --data.erasing.aspect [0.1,10.0]
    r1 0.2: --data.erasing.aspect [0.2,5.0]
    r1 0.3: --data.erasing.aspect [0.3,3.33]
    r1 0.4: --data.erasing.aspect [0.4,2.5]
    r1 0.5: --data.erasing.aspect [0.5,2.0]
    r1 0.6: --data.erasing.aspect [0.6,1.67]
    r1 0.7: --data.erasing.aspect [0.7,1.43]
    r1 0.8: --data.erasing.aspect [0.8,1.25]
    r1 0.9: --data.erasing.aspect [0.9,1.11]
paper:  # besides these values, the paper reports only the mean over the rows of p and sh, 4.48
  baseline: 5.17±0.18
  p 0.5: 4.31±0.07
  sh 0.4: 4.31±0.07
  r1 0.3: 4.31±0.07
