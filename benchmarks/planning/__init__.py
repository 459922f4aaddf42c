"""Does the rollout certificate tell which world models can plan? All tasks are synthetic."""
