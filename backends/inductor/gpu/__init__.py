"""Rewrites of a graph for a GPU."""
