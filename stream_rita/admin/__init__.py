"""What operators run against an experiment: apply, close, status and verify."""
