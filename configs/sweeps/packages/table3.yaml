# Packages, Table 3: generation and selection on MNIST and on hand postures
seeds: 3
metrics: [error]
curve: error
grid:
  data:
    MNIST: -c mnist --data.test_curve true
    hands: -c hands --data.test_curve true  # synthetic hands, not the paper's
  arm:
    neither: -c without/generation -c without/selection
    selection: -c without/generation
    generation: -c without/selection
    both:
paper:
  MNIST: [0.89, 0.77, 0.71, 0.57]
  hands: [15.6, 14.4, 10.6, 9.0]
