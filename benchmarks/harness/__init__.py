"""How a row is measured: inputs, checks, timing and the limits of the card."""
