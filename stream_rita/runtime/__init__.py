"""What every service shares: its process, retries, logs and probes."""
