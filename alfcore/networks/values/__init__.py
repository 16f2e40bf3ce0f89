"""From features to values: Q-networks, value heads and target networks."""
