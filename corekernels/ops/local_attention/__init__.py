"""Neighborhood and multi-token attention."""
