"""Worlds, simulation, replay and analysis."""
