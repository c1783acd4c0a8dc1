"""Forecasts from a real log: whether a policy would help, and how large an experiment would show it."""
