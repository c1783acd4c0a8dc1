"""Recurrent individual treatment assignment on Kafka and Redis."""
