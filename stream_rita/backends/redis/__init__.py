"""Checkpoints and lookups in Redis, on one server or a cluster."""
