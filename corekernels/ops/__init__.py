"""The ops, by family. Private: import their functions from `corekernels`."""
