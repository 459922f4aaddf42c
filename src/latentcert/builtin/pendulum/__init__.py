"""A synthetic pendulum, for the rollout certificate."""
