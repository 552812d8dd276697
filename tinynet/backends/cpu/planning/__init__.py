"""From a program to a plan: rewriting it, analysing its kernels, partitioning the batch and emitting the calls."""
