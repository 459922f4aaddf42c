"""The audit of a planning certificate."""
