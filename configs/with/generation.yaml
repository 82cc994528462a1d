# Sample generation: the paper's shift, zoom, rotation and brightness, and an elastic distortion scaled to the image
data:
  init_args:
    generation:
      class_path: erasing_app.Generation
      init_args: {translate: 3.0, scale: 0.05, rotate: 5.0, brightness: 0.1}
