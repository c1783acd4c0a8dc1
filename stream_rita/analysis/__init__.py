"""Exports an experiment, and reports whether its policy helped."""
