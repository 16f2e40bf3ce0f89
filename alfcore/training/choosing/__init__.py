"""Choosing an algorithm and its options for a task."""
