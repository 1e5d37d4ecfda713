"""Ops under torch's autograd, autocast and tracers. Imported only once torch has a say in a call."""
