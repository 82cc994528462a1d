# Packages, Figure 6: hands beside their predicted masks
base: -c hands-segmentation --data.test_curve true
seeds: 1
metrics: [f1]
picture: masks.png
grid:
  arm:
    both:
paper: [91.58]
