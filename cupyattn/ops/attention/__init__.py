"""Dense, ragged, paged, token and sparse attention, which are one op."""
