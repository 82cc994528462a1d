# The packages paper's settings for hand postures: a maxout network, generation and selection, 200,000 steps with batch size 10
model:
  class_path: erasing_app.tasks.Classification
  init_args:
    arch: maxout
    arch_options: {kernels2: 40}
    optimizer: sgd
    lr: 0.006
    momentum: 0.0
    weight_decay: 0.0
    schedule: inverse
    hold: 0.1  # 20,000 steps
data:
  class_path: erasing_app.datamodules.Hands
  init_args:
    size: 40
    grey: true
    per_class: 1600
    batch_size: 10
    package_size: 1000
    generation:
      class_path: erasing_app.Generation
      init_args: {translate: 3.0, scale: 0.05, rotate: 5.0, brightness: 0.1}
selection:
  class_path: erasing_app.HardSampleSelection
  init_args: {share: 0.5}
trainer:
  max_steps: 200000
  val_check_interval: 10000
  check_val_every_n_epoch: null
  log_every_n_steps: 1000
  precision: 32-true  # at this batch size, casting costs more than it saves
