"""Certificates that a learned representation can be used, not merely decoded."""
