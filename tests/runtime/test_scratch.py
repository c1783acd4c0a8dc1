"""The temporary folders of services."""

import tempfile

import pytest

from stream_rita.core.errors import RitaError
from stream_rita.runtime.scratch import scratch_folder


def test_the_folder_of_a_killed_process_is_removed_and_one_in_use_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "stream-rita-killed.scratch" / "rows").mkdir(parents=True)
    (other := tmp_path / "stream-rita-other").mkdir()
    with scratch_folder() as first, scratch_folder() as second:
        assert set(tmp_path.iterdir()) == {first, second, other}
    assert list(tmp_path.iterdir()) == [other]


def test_a_missing_temporary_folder_gets_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(RitaError, match="Set TMPDIR"), scratch_folder():
        pass
