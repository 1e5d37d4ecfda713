"""The CUDA back end: compiling, launching, and one launcher per kernel."""
