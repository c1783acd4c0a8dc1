"""Cuts a shard's inputs into steps, so that each command follows exactly the outcomes written before it."""

from collections.abc import Callable, Iterator

from stream_rita.backends.inbox import WAIT_S, Taken
from stream_rita.core.events.commands import Boundary, decode_command
from stream_rita.core.events.fields import Refused
from stream_rita.core.formats.journal import Step
from stream_rita.replica.replica import Replica
from stream_rita.replica.waits import Wait, for_transaction

# Each experiment adds numpy's overhead to a step, so a project with many takes more records in each.
_EXPERIMENTS_FOR_A_READ, _MOST_MORE_READS = 5, 3


class StepCutter:
    """Holds the last known ends of the input topics, which say what records may still be on their way."""

    def __init__(self, replica: Replica, clock: Callable[[], float]) -> None:
        self._replica, self._log, self._clock = replica, replica.log, clock
        self._control_end = self._log.ends("control", [0])  # Recovery may have read outcomes ahead.
        self._outcome_ends: dict[int, int] = {}  # `_control_end` is newer than the outcomes below these.
        self._cut_ends: dict[int, int] = {}
        self._cut_covers = 0  # The commands below this offset were seen before `_cut_ends` was fetched.
        self.arrived = 0  # How many outcomes the last read brought.

    @property
    def has_command(self) -> bool:
        return self._replica.control.first(0) is not None

    @property
    def has_boundary(self) -> bool:
        """Whether the next command is one."""
        command = self._replica.control.first(0)
        try:
            return command is not None and isinstance(decode_command(command.value), Boundary)
        except Refused:
            return False

    def read(self, linger_s: float) -> Iterator[Wait]:
        """Reads outcomes, and then the next command if the broker had one by then."""
        outcomes, control = self._replica.outcomes, self._replica.control
        self.arrived = outcomes.fill(linger_s)
        more_reads = min(len(self._replica.shard.experiments) // _EXPERIMENTS_FOR_A_READ, _MOST_MORE_READS)
        self.arrived += sum(outcomes.fill(0) for _ in range(more_reads if self.arrived else 0))
        if self.arrived and any(
            offset > self._outcome_ends.get(p, 0) for p, offset in outcomes.read_to.items()
        ):
            self._control_end = self._log.ends("control", [0])
        control.fill(0)
        while not control.has_passed(self._control_end):
            control.fill(WAIT_S)
            yield for_transaction("control")

    def cut(self) -> tuple[Step, Taken]:
        """Takes the outcomes that precede the next command, and the command too if none can be missing."""
        replica, now_ms = self._replica, round(self._clock() * 1000)
        outcomes, position, command = replica.outcomes, replica.position, replica.control.first(0)
        control_offset, latest_ms = position.control, now_ms
        if command is None:
            taken = outcomes.take_all()
        else:
            if command.offset >= self._cut_covers:
                self._cut_covers = replica.control.read_to[0]
                replica.check_topics()
                self._cut_ends = self._log.ends("outcomes", position.outcomes)
            latest_ms = command.timestamp_ms if command.stamped else min(command.timestamp_ms, now_ms)
            taken = outcomes.take_through(latest_ms, now_ms)
            control_offset = command.offset + 1 if outcomes.has_passed(self._cut_ends) else control_offset
        moved = {p: offset for p, offset in outcomes.offsets.items() if offset != position.outcomes[p]}
        stamped = (command is None or command.stamped) and all(part.stamped.all() for part in taken.values())
        return Step(moved, control_offset, latest_ms=None if stamped else latest_ms), taken

    def lag(self) -> int:
        """Asks how many outcomes wait. One question for the end of `.control` then serves them all."""
        offsets = self._replica.position.outcomes
        self._outcome_ends = self._log.ends("outcomes", offsets)
        self._control_end = self._log.ends("control", [0])
        return sum(max(0, end - offsets[partition]) for partition, end in self._outcome_ends.items())
