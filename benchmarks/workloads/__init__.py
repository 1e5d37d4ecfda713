"""What is measured, and against which peers. `groups.py` lists every row."""
