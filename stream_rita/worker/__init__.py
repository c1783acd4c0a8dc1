"""The worker, which owns shards, applies their outcomes and closes periods."""
