"""Calls of the C kernels other than the GEMM: elementwise code, pooling, batch statistics and copies."""
