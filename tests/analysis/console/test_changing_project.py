"""Every page of a project on two shards, whose arms and experiments come and go."""

import html
import re
from contextlib import closing

from stream_rita.analysis.report.wording import number, verdict_of
from stream_rita.cli.report import make_report
from tests.support import changing
from tests.support.commands import LiveProject
from tests.support.console import console_of, get


def test_removed_ended_and_changed_experiments_and_forgotten_people_have_true_pages(servers, tmp_path):
    tables = changing.first_tables()
    schedule = {"schedule": {"cron": "0 0 29 2 *"}}
    made = LiveProject(servers, tmp_path, tables["experiments"], tables["metrics"], shards=2, tables=schedule)
    with closing(made) as project, console_of(project.path) as address:

        def apply(tables):
            project.experiments = tables["experiments"]
            assert not project.apply().startswith("Error")

        def text(path):
            status, page = get(address + path)
            assert status != 500, path
            return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())

        apply(tables)
        changing.play(tables, project.send, project.command, apply, range(1, 7))
        project.send([{"individual": "stays", "values": {"correct": 3}, "arms": {"hints": "A"}}])
        project.command("boundary", experiment="*")
        tables["experiments"]["hints"]["caliper"] = 0.1
        apply(tables)
        project.worker()
        for name, period in (("hints", 7), ("length", 4), ("colour", 6)):
            reached = f"These findings reach period {period}."
            project.wait_until(lambda name=name, reached=reached: reached in text(f"/experiments/{name}"))

        assert re.search(r"Next close in \S+ \w+ .* length lessons No holdout – Removed", text("/"))  # noqa: RUF001
        hints = text("/experiments/hints")
        assert "The arm C was removed in period 4" in hints and "Switched on" in hints
        assert 'arms went from ["A", "B", "C"] to ["A", "B", "C", "D"]' in hints
        assert "At the next close 9 caliper becomes 0.1" in hints
        findings = make_report(project.connection, None, experiment="hints")
        assert verdict_of(findings).sentence in hints
        for group in findings.holdout.groups[:2]:
            assert f"{group.individuals} {number(group.score)} {number(group.total)}" in hints
        assert "Ended on short" in text("/experiments/length")
        assert "They have not entered the experiment" in text("/individual?id=outsider6")
        stays = text("/individual?id=stays&experiment=colour")
        assert "They are not in colour" in stays and re.search(
            r"Reason 7 [ABD] \S+ \S+ [01] 33.33% \w+", stays
        )

        project.command("forget", individual="stays")
        project.wait_until(lambda: "they were forgotten" in text("/individual?id=stays"))
        project.send(
            [
                {"type": "enroll", "individual": "stays"},
                {"type": "enroll", "individual": "stays", "arms": {"hints": "A"}},
            ]
        )
        project.wait_until(lambda: "No period has closed since they entered" in text("/individual?id=stays"))
