"""Where the figures go: the terminal, the JSON files, and the pages with their plots."""
