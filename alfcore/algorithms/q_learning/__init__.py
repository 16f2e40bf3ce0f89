"""Off-policy methods, which learn Q-values from a replay buffer."""
