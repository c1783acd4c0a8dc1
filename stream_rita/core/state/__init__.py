"""What a shard knows of its individuals, and how an arm is read from it."""
