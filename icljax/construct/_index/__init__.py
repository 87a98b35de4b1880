"""Regression on a few hidden directions."""
