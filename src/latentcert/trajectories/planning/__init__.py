"""The planning certificate: does a planner reach its goals with this model?"""
