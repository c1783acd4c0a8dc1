"""Reproduces the results and figures of the paper that defines RITA."""
