title: Selection on Fashion-MNIST, at equal time and at equal steps
base: -c benchmarks/fashion-mnist-short.yaml -c with/erasing
seeds: 3
grid:
  arm:
    no selection:
    selection, equal time: -c with/selection --trainer.max_steps 740
    selection, equal steps: -c with/selection
