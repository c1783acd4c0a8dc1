"""Closes a period: the global rank, the next decisions and the summary."""
