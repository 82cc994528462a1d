# Re-identification by TriNet: a batch-hard triplet loss, 150 epochs
model:
  init_args:
    method: trinet
    margin: 0.5
    optimizer: adam
    lr: 2.0e-4
    body_lr: 1.0
    weight_decay: 5.0e-4
    schedule: exponential
    hold: 0.6667  # 100 epochs
data:
  init_args:
    per_person: 4
trainer:
  max_epochs: 150
