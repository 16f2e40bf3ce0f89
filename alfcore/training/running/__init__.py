"""A whole run: its loop, its checkpoints and its resumption."""
