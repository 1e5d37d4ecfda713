"""The CUDA back end: for each op, the choice of its kernels and their parameters."""
