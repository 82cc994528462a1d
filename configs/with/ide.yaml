# Re-identification by IDE: a softmax over the identities, 50 epochs
model:
  init_args:
    method: ide
    optimizer: sgd
    lr: 0.1
    body_lr: 0.1
    nesterov: true
    weight_decay: 5.0e-4
    schedule: steps
    milestones: [0.8]  # epoch 40
data:
  init_args:
    per_person: null
trainer:
  max_epochs: 50
