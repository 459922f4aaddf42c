"""What the certificates of trajectories share: the state, its reader, and the checks of change, effect and overlap."""
