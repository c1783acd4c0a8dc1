import numpy as np
import pytest

from stream_rita.backends.files.tables import open_columns
from stream_rita.core.errors import RitaError
from stream_rita.study.logfile import parse_duration, read_log

DAY_MS = 86_400_000


@pytest.fixture
def read(tmp_path):
    def read(*rows, **options):
        (tmp_path / "log.csv").write_text("\n".join(["user,at,score,arm", *rows]))
        return read_log(tmp_path / "log.csv", individual="user", time="at", value="score", **options)

    return read


def test_rows_fall_into_aligned_periods_and_empty_ones_keep_their_number(read):
    log = read("b,1970-01-05,1,B", "a,1970-01-02T23:59:59.999,2,", "b,1970-01-02T08:00,3,A", arm="arm")
    assert log.individuals[log.who].tolist() == ["b", "a", "b"]
    assert log.values.tolist() == [3, 2, 1]
    assert log.arms.tolist() == ["A", None, "B"]
    assert log.periods.tolist() == [1, 1, 4]
    assert log.boundary_times_ms.tolist() == [day * DAY_MS for day in (2, 3, 4, 5)]


def test_rows_of_the_same_time_keep_the_files_order(read):
    log = read(*(f"a,{row % 2},{row},A" for row in range(200)))
    assert log.values.tolist() == [*range(0, 200, 2), *range(1, 200, 2)]
    assert log.arms is None


def test_weeks_start_on_the_first_rows_day(read):
    log = read("a,1970-01-03T12:00,1,A", "a,1970-01-09T23:00,1,A", "a,1970-01-10,1,A", period="1w")
    assert log.periods.tolist() == [1, 1, 2]
    assert log.boundary_times_ms.tolist() == [9 * DAY_MS, 16 * DAY_MS]


def test_too_many_periods_are_refused_with_a_length_that_works(read):
    assert len(read("a,0,1,A", "a,99999,1,A", period="1s").boundary_times_ms) == 100_000
    rows = ("a,0,1,A", "a,100000,1,A")
    with pytest.raises(RitaError, match=r"100,001 periods.*such as 2s"):
        read(*rows, period="1s")
    assert len(read(*rows, period="2s").boundary_times_ms) == 50_001


def test_a_missing_id_is_refused_but_an_arm_may_be_called_none(read):
    assert read("a,0,1,None", arm="arm").arms.tolist() == ["None"]
    with pytest.raises(RitaError, match="data row 2, column 'user'"):
        read("a,0,1,A", "None,0,1,A")


def test_durations():
    lengths_ms = [parse_duration(text) for text in ("90s", "15m", "1.5h", " 1 D", "2w")]
    assert lengths_ms == [90_000, 900_000, 5_400_000, DAY_MS, 14 * DAY_MS]


@pytest.mark.parametrize("text", ["", "1", "0d", "-1d", "1M", "1y", "0.0001s", "99999999999w"])
def test_bad_durations(text):
    with pytest.raises(RitaError, match="not a period length"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("name", "time", "rows", "students", "days", "empty_days"),
    [
        ("kddcup_algebra05.csv", "timestamp", 129_998, 114, 282, 63),  # 281.04 days from first to last
        ("forget_se.csv", "log_id", 10_873, 186, 93, 7),
    ],
)
def test_real_logs(shared_data, name, time, rows, students, days, empty_days):
    log = read_log(shared_data / name, individual="user_id", time=time, value="correct")
    assert (len(log.who), len(log.individuals), len(log.boundary_times_ms)) == (rows, students, days)
    assert days - len(np.unique(log.periods)) == empty_days
    until_boundary_ms = log.boundary_times_ms[log.periods - 1] - log.times_ms
    assert ((until_boundary_ms > 0) & (until_boundary_ms <= DAY_MS)).all()
    assert (np.diff(log.times_ms) >= 0).all()


def test_the_fence_of_a_pasted_block_is_no_id(tmp_path):
    (tmp_path / "ids.csv").write_text("```csv\nuser,name\nu1,Ada\n```\n")
    with (
        open_columns(tmp_path / "ids.csv", ["user"]) as columns,
        pytest.raises(RitaError, match=r"row 2.*Markdown"),
    ):
        columns["user"].ids()
