"""The rollout certificate: for how many steps does a model move the state as the world does?"""
