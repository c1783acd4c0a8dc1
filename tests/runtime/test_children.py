"""Work that runs in a process of its own."""

import os
import threading
import time

import pytest

from stream_rita import RitaError
from stream_rita.runtime.children import in_child


def die_while_sending():
    yield "started"
    threading.Timer(0.3, os._exit, [1]).start()
    yield bytes(10_000_000)  # Far more than a pipe holds.


def test_a_child_that_dies_part_way_through_a_result_is_explained():
    results = in_child(die_while_sending, threading.Event())
    assert next(results) == "started"
    time.sleep(2)
    with pytest.raises(RitaError, match="stopped early"):
        next(results)
