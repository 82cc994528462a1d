title: Selection when a tenth of MNIST's training labels are wrong
base: -c mnist --data.label_noise 0.1 --trainer.max_steps 6000 --trainer.val_check_interval 6000
seeds: 1
grid:
  arm:
    no selection: -c without/selection
    selection:
    selection, skip 0.1: --selection.skip 0.1
