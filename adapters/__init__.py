"""One module for each array library or drop-in API. Importing this package loads none."""
