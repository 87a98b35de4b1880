"""Adaptivity under shift."""
