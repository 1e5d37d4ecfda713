"""Runs ops: their registry, plans and replays, CUDA graphs and `vjp`."""
