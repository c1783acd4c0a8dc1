"""Experiments as a release stored them. Every later release must open them and decide alike."""
