# Random Erasing as in the authors' code: larger rectangles of one color
data:
  init_args:
    erasing:
      class_path: erasing_app.RandomErasing
      init_args: {p: 0.5, area: [0.02, 0.4], aspect: [0.3, 3.33], fill: released, placement: fit}
