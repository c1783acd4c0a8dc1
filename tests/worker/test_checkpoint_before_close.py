"""A close that meets a checkpoint on its way to Redis."""

from tests.support.live import changed_program

OUTCOMES = [{"individual": f"u{number}", "value": number} for number in range(40)]
# Holds a write of any members for as long as the file exists, and says what happens meanwhile.
HELD_UP = """
import os, sys, time
from stream_rita.core.formats.checkpoint import Changes
from stream_rita.core.state.frozen import FrozenRows
from stream_rita.worker.checkpoints import Checkpoints
from stream_rita.worker import checkpoints

def telling(what, call):
    return lambda *given: print(what, file=sys.stderr, flush=True) or call(*given)

def held_up(changes, chunks=Changes.chunks):
    while changes.memberships and os.path.exists({path!r}):
        telling("Held up.", time.sleep)(0.05)
    yield from chunks(changes)

Changes.chunks, FrozenRows.save = held_up, telling("Copying members.", FrozenRows.save)
Checkpoints.is_worth_waiting_for = telling("Waiting.", Checkpoints.is_worth_waiting_for)
checkpoints._LONGEST_WAIT_S = {longest_wait_s}
"""


def close_during_a_write(live, hold, longest_wait_s):
    hold.touch()
    experiment = live(min_ranked=2)
    change = HELD_UP.format(path=str(hold), longest_wait_s=longest_wait_s)
    worker = experiment.worker(program=changed_program(change)).ready()
    experiment.send(OUTCOMES)
    experiment.wait_until(lambda: "Held up." in worker.log and len(experiment.read("decisions")) == 40)
    experiment.boundary()
    return experiment, worker


def test_it_lets_the_write_end_and_copies_nobody(live, tmp_path):
    experiment, worker = close_during_a_write(live, tmp_path / "hold", 1e9)
    experiment.wait_until(lambda: "Waiting." in worker.log)
    (tmp_path / "hold").unlink()
    assert experiment.summaries(1)[0]["responded"] == 40
    assert "Copying members." not in worker.log


def test_the_wait_shows_in_the_metrics_and_the_log(live, tmp_path):
    experiment, worker = close_during_a_write(live, tmp_path / "hold", 1e9)
    experiment.wait_until(lambda: worker.metric("rita_wait_seconds", reason="redis", shard="0"))
    experiment.wait_until(lambda: "A close is waiting for a checkpoint" in worker.log)
    (tmp_path / "hold").unlink()
    assert experiment.summaries(1)[0]["responded"] == 40
    assert worker.metric("rita_wait_seconds", reason="redis") == []


def test_it_goes_ahead_of_a_write_that_takes_too_long(live, tmp_path):
    experiment, worker = close_during_a_write(live, tmp_path / "hold", 0.2)
    assert experiment.summaries(1)[0]["responded"] == 40
    assert "Copying members." in worker.log
    (tmp_path / "hold").unlink()
    (header,) = experiment.checkpointed(period=1, records=40)
    assert header.state.decisions == 80
