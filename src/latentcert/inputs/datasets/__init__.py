"""Stored data sets of episodes, in the formats that the field trains on."""
