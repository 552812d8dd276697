"""From a program to kernels, for one batch size and one `Machine`. dispatch_graph.py runs the passes in order."""
