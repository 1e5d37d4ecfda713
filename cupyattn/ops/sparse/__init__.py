"""Building sparse indexes."""
