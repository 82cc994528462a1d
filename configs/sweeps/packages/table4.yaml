# Packages, Table 4: generation and selection on hand masks
base: -c hands-segmentation --data.test_curve true
seeds: 3
metrics: [precision, recall, f1]
curve: f1
grid:
  arm:
    neither: -c without/generation -c without/selection
    selection: -c without/generation
    generation: -c without/selection
    both:
paper: [89.58/90.08/89.83, 89.57/89.09/89.33, 90.36/92.49/91.41, 90.23/92.98/91.58]
