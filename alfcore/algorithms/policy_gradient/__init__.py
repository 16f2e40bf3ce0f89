"""On-policy methods, which learn a policy from their latest rollout."""
