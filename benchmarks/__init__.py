"""Measurements of learning and of speed. Run them from the repository's root."""
