import os

# The tests' matrices are tiny, and BLAS's idle threads would spin on the cores that other tests need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
