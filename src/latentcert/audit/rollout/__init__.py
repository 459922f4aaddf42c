"""The rollout certificate."""
