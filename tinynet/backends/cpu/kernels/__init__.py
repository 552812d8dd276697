"""Calls of the C kernels other than the GEMM: elementwise code, batch statistics and copies."""
