"""Writes what `tests/released` holds later versions to. Run `python -m tools.release --help`."""
