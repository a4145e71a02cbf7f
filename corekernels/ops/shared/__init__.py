"""Launches and NumPy helpers that several families use."""
