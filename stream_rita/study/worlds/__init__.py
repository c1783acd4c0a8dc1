"""Simulated populations: a `World` describes one, and a `Realisation` is one seeded draw of it."""

from stream_rita.study.worlds.attendance import Attendance
from stream_rita.study.worlds.built_in import PAPER_WORLDS
from stream_rita.study.worlds.realisation import Period, Realisation
from stream_rita.study.worlds.world import Effect, World

__all__ = ["PAPER_WORLDS", "Attendance", "Effect", "Period", "Realisation", "World"]
