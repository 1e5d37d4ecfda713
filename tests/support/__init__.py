"""What tests share: float64 references, makers of inputs, and a fake GPU."""
