"""Faults on real processes and servers, each checked against a run without faults."""
