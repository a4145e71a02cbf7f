"""Matrix products with few rows."""
