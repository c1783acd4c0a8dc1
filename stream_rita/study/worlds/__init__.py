"""Simulated populations: a `World` describes one, and a `Realisation` is one seeded draw of it."""

from stream_rita.study.worlds.attendance import Attendance
from stream_rita.study.worlds.built_in import BEHAVING_WORLDS, PAPER_WORLDS
from stream_rita.study.worlds.lives import Lives
from stream_rita.study.worlds.realisation import Period, Realisation
from stream_rita.study.worlds.world import Attribute, Effect, Rating, Switch, World

__all__ = [
    "BEHAVING_WORLDS",
    "PAPER_WORLDS",
    "Attendance",
    "Attribute",
    "Effect",
    "Lives",
    "Period",
    "Rating",
    "Realisation",
    "Switch",
    "World",
]
