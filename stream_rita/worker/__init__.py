"""The service: shard ownership, steps, recovery and the services around them."""
