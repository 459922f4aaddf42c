"""Does the planning certificate foretell which world models plan? All data is simulated."""
