"""MNIST, Fashion-MNIST and CIFAR, in each format in which they are distributed."""
