"""Experiments on sequences."""
