"""What every service shares: its process, retries, logs, HTTP server and probes."""
