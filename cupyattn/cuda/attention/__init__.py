"""Attention on a GPU. forward.py and backward.py choose a kernel, and each kernel has a module."""
