"""Where one experiment stands, and how a change of settings reaches it."""

from typing import Any, Self

import msgspec
from msgspec.structs import replace

from stream_rita.core.arrays import Floats, Mask
from stream_rita.core.events.commands import Ranges
from stream_rita.core.events.fields import Problem, Refused
from stream_rita.core.settings import Design, Experiment

MOST_ARMS_EVER = 32  # Members store `removed_arms` in 32 bits.
_MOST_ENTRIES = 50
_MOST_OFF_WINDOWS = 50
_REPORTED = ("policy", "end")  # The report needs these entries of the log, so the others are dropped first.
# These settings wait for a boundary. Any other change takes effect at once, and so does removing an arm.
AT_BOUNDARY = ("arms", "policy", "context", "bounds", "caliper", "min_ranked")


class Offer(msgspec.Struct, frozen=True, array_like=True):
    """An arm, and the periods in which it was on offer."""

    name: str
    first_period: int
    removed_in: int | None = None


class LogEntry(msgspec.Struct, frozen=True, array_like=True):
    """Something that was done to an experiment: a command, or a setting that took effect."""

    period: int
    time_s: float
    what: str
    old: Any = None
    new: Any = None


class Lifecycle(msgspec.Struct, frozen=True, omit_defaults=True):
    """Holds one experiment's settings, open period and controls. A command replaces it with a new one."""

    number: int  # Stands for the experiment in Redis's records. No number is used twice.
    experiment: Experiment  # The settings in force.
    offers: tuple[Offer, ...]  # Every arm that it has had. An arm is stored as its position here, its id.
    ranges: Ranges = []
    began_s: float | None = None
    period: int = 1  # The open period.
    boundary_s: float | None = None  # When the last period closed.
    discarded: int = 0  # The last period that was discarded.
    paused: bool = False
    ended: str | None = None  # An arm, or "best".
    off_s: float | None = None  # When it was switched off, while it still is.
    off_windows: tuple[tuple[float, float], ...] = ()  # Each earlier `off`, with the `on` that ended it.
    removed: bool = False  # Taken out of the settings after its end. Only its report and its name are left.
    log: tuple[LogEntry, ...] = ()  # The latest entries.

    @classmethod
    def new(cls, number: int, experiment: Experiment) -> Self:
        return cls(number, experiment, tuple(Offer(arm, 1) for arm in experiment.arms))

    @property
    def name(self) -> str:
        return self.experiment.name

    @property
    def is_off(self) -> bool:
        return self.off_s is not None

    @property
    def on_s(self) -> float | None:
        """When it was last switched on."""
        return self.off_windows[-1][1] if self.off_windows else None

    @property
    def arm_names(self) -> tuple[str, ...]:
        """The name of every arm that it has had, by id."""
        return tuple(offer.name for offer in self.offers)

    @property
    def offered(self) -> list[int]:
        """The ids of the arms on offer, in the order of the settings, which is the policy's order."""
        return list(map(self.arm_names.index, self.experiment.arms))

    @property
    def removed_arms(self) -> int:
        """A bit for the id of each arm that has been removed."""
        return sum(1 << arm for arm, offer in enumerate(self.offers) if offer.removed_in)

    @property
    def default_arm(self) -> int:
        return self.arm_names.index(self.experiment.default_arm)

    def while_off(self, times_s: Floats) -> Mask | bool:
        """Which events count as `off`: all while it is off, and later those dated while it was."""
        if self.is_off or not self.off_windows:
            return self.is_off
        off: Mask | bool = False
        earliest_s = times_s.min(initial=float("inf"))
        for off_s, on_s in self.off_windows:
            if on_s > earliest_s:
                off |= (times_s > off_s) & (times_s < on_s)
        return off

    def switched_on(self, off_s: float, on_s: float) -> Self:
        windows = (*self.off_windows, (off_s, on_s))
        if len(windows) > _MOST_OFF_WINDOWS:
            # The oldest two become one, so nothing in either is ever counted.
            windows = ((windows[0][0], windows[1][1]), *windows[2:])
        return replace(self, off_s=None, off_windows=windows).noting(on_s, "on")

    def noting(self, time_s: float, what: str, old: Any = None, new: Any = None) -> Self:
        """This lifecycle with one more entry in its log."""
        log = list(self.log)
        if len(log) >= _MOST_ENTRIES:
            log.remove(next((entry for entry in log if entry.what not in _REPORTED), log[0]))
        return replace(self, log=(*log, LogEntry(self.period, time_s, what, old, new)))

    def at_once(self, wanted: Experiment, recorded: Experiment, time_s: float) -> Self:
        """Applies the part of the `wanted` settings that does not wait for a boundary.

        `recorded` are the settings that they replace. Raises Refused for a change that is not allowed.
        """
        now, name = self.experiment, self.name
        kept = tuple(arm for arm in now.arms if arm in wanted.arms)
        if now.default_arm not in kept:
            raise refusal(
                f"{name}: {now.default_arm!r} is the default arm, which cannot go; first make another "
                "the default"
            )
        if kept != tuple(arm for arm in wanted.arms if arm in kept):
            raise Refused(
                Problem(
                    "fixed_setting",
                    f"arms of {name} are in another order, which would change the draws; put them back",
                )
            )
        added = [arm for arm in wanted.arms if arm not in kept]
        if again := [arm for arm in added if arm in self.arm_names]:
            raise refusal(
                f"{name}: the arm {again[0]!r} was removed, and its past keeps that name; use another"
            )
        # A change that was still waiting at the end may stay in the file, although it never takes effect.
        if self.ended is not None and _plan_of(wanted) not in (_plan_of(now), _plan_of(recorded)):
            raise refusal(f"{name} has ended, so its arms and its policy cannot change; put them back")
        if len(self.offers) + len(added) > MOST_ARMS_EVER:
            raise refusal(
                f"{name} cannot have over {MOST_ARMS_EVER} arms in its life; start a new experiment"
            )
        waiting = {key: getattr(now, key) for key in AT_BOUNDARY} | {"arms": kept}
        if wanted.default_arm not in kept:
            waiting["default"] = now.default_arm  # The new default is an arm that is not on offer yet.
        try:
            return self._with(Experiment.model_validate(dict(wanted) | waiting), time_s)
        except ValueError:
            raise refusal(
                f"{name}: an arm goes at once and a new one comes at the next boundary, and until "
                f"then its policy cannot serve {list(kept)}; add first, and remove after the boundary"
            ) from None

    def at_boundary(self, wanted: Experiment) -> Experiment:
        """The settings after the next boundary. The end cancels a change of arms or policy that waits."""
        cancelled = self.ended is not None and _plan_of(wanted) != _plan_of(self.experiment)
        return self.experiment if cancelled else wanted

    def next_period(self, wanted: Experiment, time_s: float) -> Self:
        return replace(self, period=self.period + 1)._with(self.at_boundary(wanted), time_s)

    def _with(self, experiment: Experiment, time_s: float) -> Self:
        if experiment == self.experiment:
            return self
        offers = [
            offer
            if offer.name in experiment.arms
            else replace(offer, removed_in=offer.removed_in or self.period)
            for offer in self.offers
        ]
        offers += [Offer(arm, self.period) for arm in experiment.arms if arm not in self.arm_names]
        changed = replace(self, experiment=experiment, offers=tuple(offers))
        old, new = (each.model_dump(mode="json") for each in (self.experiment, experiment))
        for key in Design.model_fields:
            if old[key] != new[key]:
                changed = changed.noting(time_s, key, old[key], new[key])
        return changed


def _plan_of(experiment: Experiment) -> tuple[tuple[str, ...], str]:
    return experiment.arms, experiment.policy


def refusal(detail: str) -> Refused:
    return Refused(Problem("refused_change", detail))
