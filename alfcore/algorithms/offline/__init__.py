"""Methods that learn from a dataset."""
