"""The production worker on an in-memory log and store, under faults that a seed reproduces."""
