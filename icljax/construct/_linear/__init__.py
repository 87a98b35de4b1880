"""Least squares and ridge regression as weights."""
