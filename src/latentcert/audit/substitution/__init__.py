"""The audit of a substitution certificate."""
