"""Local polynomial regression as weights."""
