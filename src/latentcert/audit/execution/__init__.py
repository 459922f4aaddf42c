"""The audit of an execution certificate."""
