"""Simulated worlds, forecasts on real logs, and the load tool."""
