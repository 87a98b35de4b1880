"""Learning from sequences in context."""
