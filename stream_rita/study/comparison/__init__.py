"""Compares a policy with other systems, over many seeds of one world."""

from stream_rita.study.comparison.results import Mean, WorldComparison
from stream_rita.study.comparison.systems import compare

__all__ = ["Mean", "WorldComparison", "compare"]
