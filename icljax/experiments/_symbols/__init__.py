"""Fresh symbols."""
