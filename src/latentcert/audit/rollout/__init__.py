"""The audit of a rollout certificate."""
