"""Kafka, Redis, and the local servers for the demo and the tests."""
