"""`Agent`, and the representations and rewards that it puts beside a controller."""
