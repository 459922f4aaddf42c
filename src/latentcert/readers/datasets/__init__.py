"""Data sets of episodes, as Minari, D4RL, robomimic, stable-worldmodel and LeRobot store them."""
