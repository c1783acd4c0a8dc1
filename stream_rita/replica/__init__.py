"""Rebuilds a shard from its topics. The worker and `verify` share it."""
