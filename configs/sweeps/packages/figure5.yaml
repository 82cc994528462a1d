# Packages, Figure 5: the error on hand postures against steps
base: -c hands --data.test_curve true
seeds: 3
metrics: [error]
curve: error
grid:
  arm:
    neither: -c without/generation -c without/selection
    selection: -c without/generation
    generation: -c without/selection
    both:
paper: [15.6, 14.4, 10.6, 9.0]
