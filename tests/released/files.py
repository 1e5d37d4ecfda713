"""What release 0.1.0, commit 0a36add, wrote with `python -m tools.release`. Never write these again."""

from pathlib import Path

FOLDER = Path(__file__).parent / "0.1.0"
