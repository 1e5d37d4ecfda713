"""Where the figures go: the terminal, the JSON files, and the performance page with its plots."""
