"""Calls of the C kernels that are not linear ops or pooling: elementwise code, norms, sequence layers and copies."""
