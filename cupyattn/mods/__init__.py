"""Score and mask functions: traced into an expression graph, from which every other form follows."""
