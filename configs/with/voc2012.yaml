# Detection trained on VOC 2007 and 2012 together
data:
  init_args:
    years: [2007, 2012]
