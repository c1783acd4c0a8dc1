"""Reads outcomes and commands, and applies outcomes to their individuals."""
