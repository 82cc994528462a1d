# Random Erasing in the whole image and in each box (I+ORE), with the values for detection
data:
  init_args:
    erasing:
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.2], aspect: [0.3, 3.33], fill: noise, placement: paper, within: both}
