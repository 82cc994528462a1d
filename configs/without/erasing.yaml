# No erasing
data:
  init_args:
    erasing: null
