"""The pipeline of every certificate: freeze, fit, unseal, judge and write."""
