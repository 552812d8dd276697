"""From a program to a plan: analysing its kernels, partitioning the batch and emitting the calls."""
