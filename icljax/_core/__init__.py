"""What every part shares: checks, numerics, pytrees and the arithmetic of attention."""
