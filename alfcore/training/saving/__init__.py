"""The run directory: what a run writes there, and how it is read back."""
