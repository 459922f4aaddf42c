"""The bound on starts that the estimate of a rollout study's cost uses."""

MOST_STARTS = 10_000
