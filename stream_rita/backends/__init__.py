"""Kafka, Redis and users' files: all the I/O that the programs share."""
