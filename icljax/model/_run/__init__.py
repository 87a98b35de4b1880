"""The forward passes, and the choice among them."""
