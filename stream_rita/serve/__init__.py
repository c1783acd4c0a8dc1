"""The HTTP service that answers lookups."""
