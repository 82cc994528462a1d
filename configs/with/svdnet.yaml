# Re-identification by SVDNet: 25,000 steps of IDE, then seven rounds of 16,000 that make one layer orthogonal
model:
  init_args:
    method: svdnet
    optimizer: sgd
    lr: 0.1
    body_lr: 0.1
    nesterov: true
    weight_decay: 5.0e-4
    schedule: steps
    milestones: [0.146]  # step 20,000
data:
  init_args:
    per_person: null
trainer:
  max_steps: 137000
