"""One experiment on one shard: its members, the events that reach them, and the commands that move them."""
