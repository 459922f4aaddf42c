"""The certificates of trajectories, closure and rollout, and the checks on the state that they share."""
