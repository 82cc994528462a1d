# No sample generation
data:
  init_args:
    generation: null
