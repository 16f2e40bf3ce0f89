"""Several agents: independent learners, central critics, and mixed values."""
