"""The console in Chromium, on a project that a real worker runs."""

import csv
import io
import random
import re
import zipfile
from contextlib import closing
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from stream_rita.analysis.report.wording import number, span, verdict_of
from stream_rita.backends.redis.lookups import Lookups
from stream_rita.backends.watching import wait_for_checkpoints
from stream_rita.cli.report import make_report
from stream_rita.local import Servers
from stream_rita.local.redis import RedisServer
from tests.support.browser import chromium
from tests.support.commands import LiveProject
from tests.support.console import console_of, get
from tests.support.live import PATIENCE_S

expect.set_options(timeout=PATIENCE_S * 1000)

ARMS = ['<img src=x onerror="alert(1)">', "<b>B</b> &amp; %{y}"]
ODD_ID = "../<script>alert(2)</script>?&#é"
NAMES = [ODD_ID, *(f"u{who}" for who in range(1, 600))]
PERIODS = 5
# What an arm is worth to an individual, given the numbers of both.
WORTH = {"helps": lambda who, arm: who % 2 == arm, "same": lambda who, arm: 1, "harms": lambda who, arm: arm}
DESIGN = {"arms": ARMS, "holdout": 0.4, "policy": "pooled"}
METRICS = {name: {"measure": "mean"} for name in WORTH}
EXPERIMENTS = {name: DESIGN | {"metric": name} for name in WORTH}
EXPERIMENTS["waiting"] = {"arms": ["A", "B"], "metric": "same", "holdout": 0.1, "traffic": 0}


def play(project, period):
    """Returns what was sent, with the arms as they were looked up."""
    noise = random.Random(period)
    found = Lookups(project.connection.config, PATIENCE_S).arms(NAMES, list(WORTH), [None] * len(NAMES))
    answers = [dict(zip(WORTH, arms, strict=True)) for arms in zip(*found, strict=True)]
    events = [
        {
            "individual": name,
            "arms": arms,
            "values": {
                key: WORTH[key](who, ARMS.index(arm)) + noise.gauss(0, 0.1) for key, arm in arms.items()
            },
        }
        for who, (name, arms) in enumerate(zip(NAMES, answers, strict=True))
    ]
    project.send(events)
    project.boundary(periods=dict.fromkeys(WORTH, period))
    project.summaries(period * len(WORTH))
    wait_for_checkpoints(project.connection, dict.fromkeys(WORTH, period))
    return events


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def project(servers, redis, tmp_path_factory):
    own = Servers(servers.bootstrap, redis.url)
    with closing(LiveProject(own, tmp_path_factory.mktemp("console"), EXPERIMENTS, METRICS)) as project:
        worker, console = project.worker(), project.start("console")
        project.address = f"http://127.0.0.1:{console.port}"
        worker.ready()
        project.send(
            [b"<script>alert(3)</script>", {"type": "enroll", "individual": "u1", "arms": {"waiting": "B"}}]
        )
        project.sent = [play(project, period) for period in range(1, PERIODS + 1)]
        project.wait_until(lambda: console.get("/healthz")[0] == 200)
        yield project
        assert console.stop() == 0 and "Traceback" not in console.log, console.log


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, project):
    """It fails the test if a script breaks or is blocked, a dialog opens, or another host is asked."""
    faults = []
    with closing(browser.new_context(base_url=project.address)) as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on(
            "request", lambda asked: asked.url.startswith("http://127.0.0.1:") or faults.append(asked.url)
        )
        yield page
    assert faults == []


def open_settled(page, project, name):
    page.goto(f"/experiments/{name}")
    expect(page.locator("#as-of")).to_have_text(f"These findings reach period {len(project.sent)}.")


def test_the_front_page_gives_verdicts_and_health_and_is_searched_by_keyboard(page, project):
    for name in WORTH:
        open_settled(page, project, name)
    page.goto("/")
    for name, text in {"helps": "Helps", "same": "No clear difference", "harms": "Does harm"}.items():
        expect(page.locator(f"#experiment-{name} .label")).to_have_text(text)
    expect(page.locator("#experiment-harms")).to_contain_text("A single arm does better")
    expect(page.locator("#experiment-waiting")).to_contain_text("outside it got another arm")
    expect(page.locator("#health")).to_contain_text(f"Events read{len(project.sent) * len(NAMES) + 2:,}")
    expect(page.locator("#rejected-invalid_json")).to_contain_text("one JSON object")
    expect(page.locator("#rejected-invalid_json pre")).to_have_text("<script>alert(3)</script>")

    # The skip link, the home link, the id and its button, the rejected record, the search.
    for _ in range(6):
        page.keyboard.press("Tab")
    page.keyboard.type("does HARM")
    expect(page.locator("#list tbody a")).to_have_text(["harms"])
    shared = page.url
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_contain_text("The policy did worse than a single arm")
    page.goto(shared)
    expect(page.locator("#list tbody a")).to_have_text(["harms"])


def test_an_experiment_says_what_the_report_says_and_offers_it_with_the_export(page, project, tmp_path):
    open_settled(page, project, "helps")
    findings = make_report(project.connection, None, experiment="helps")
    expect(page.locator("#verdict")).to_have_text(verdict_of(findings).sentence)
    shown = page.locator("#report #versus tbody td b")
    expect(shown).to_have_text(
        [f"{number(each.score.estimate, '+')} ({span(each.score)})" for each in findings.holdout.versus]
    )
    expect(page.locator(".plot.js-plotly-plot")).to_have_count(5)
    expect(page.locator("#chart-shares .legendtext")).to_have_text(ARMS)

    point = page.locator("#chart-switches .point").last
    point.scroll_into_view_if_needed()
    point.hover(force=True)
    expect(page.locator("#chart-switches .hoverlayer")).to_contain_text(
        f"{findings.course.switch_rates[-1]:.1%}"
    )

    def download(link):
        with page.expect_download() as started:
            page.get_by_role("link", name=link).click()
        return started.value.path()

    assert "The policy helped" in download("Download the report").read_text()
    with zipfile.ZipFile(download("Export as CSV")) as archive:
        rows = list(csv.DictReader(io.TextIOWrapper(archive.open("helps.csv"), "utf-8")))
    assert len(rows) == len(project.sent) * len(NAMES) and ODD_ID in {row["individual"] for row in rows}


def test_advice_names_the_experiment_that_it_is_about(page, project):
    open_settled(page, project, "harms")
    expect(page.locator("#concerns")).to_contain_text("stream-rita off --experiment harms")
    expect(page.locator("#concerns")).to_contain_text("stream-rita end --arm ARM --experiment harms")


def test_an_individuals_page_shows_what_they_were_given_and_sent(page, project):
    open_settled(page, project, "harms")
    page.get_by_label("An individual's id").fill(ODD_ID)
    page.keyboard.press("Enter")
    page.locator("#memberships").get_by_role("link", name="harms").click()
    expect(page.locator("h1")).to_have_text(f"{ODD_ID} in harms")
    expect(page.locator("#why")).to_contain_text(re.compile("The policy drew it|They are in the holdout"))
    expect(page.locator(".plot.js-plotly-plot")).to_have_count(2)
    shown = [row.locator("th, td").all_text_contents() for row in page.locator("#periods tbody tr").all()]
    for period, (cells, (sent, *_)) in enumerate(zip(reversed(shown), project.sent, strict=True), 1):
        arm = sent["arms"]["harms"]
        assert cells[:2] == [str(period), arm]
        assert float(cells[5].rstrip("%")) / 100 == pytest.approx(arm.probability, abs=1e-4)
        assert float(cells[2]) == pytest.approx(sent["values"]["harms"], rel=0.01)


def test_pages_fit_a_phone_and_follow_dark_mode(page, project):
    page.set_viewport_size({"width": 360, "height": 740})
    open_settled(page, project, "helps")
    tick = page.locator("#chart-lift .xtick text").first
    expect(tick).to_have_css("fill", "rgb(86, 97, 112)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 18, 23)")
    expect(tick).to_have_css("fill", "rgb(155, 167, 181)")
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360
    for path in ("/", f"/individual?{urlencode({'id': ODD_ID})}"):
        page.goto(path)
        assert page.evaluate("() => document.documentElement.scrollWidth") == 360, path


def test_what_is_missing_gets_a_page_that_says_why(page):
    page.goto("/experiments/waiting")
    expect(page.locator("#opening")).to_contain_text("no period has closed")
    expect(page.locator("#opening")).to_contain_text("stream-rita close --experiment waiting")
    expect(page.locator("#outside")).to_contain_text("Beyond its traffic1")
    for path, status, text in (
        ("/experiments/<i>x", 404, "There is no experiment <i>x"),
        ("/individual?id=nobody", 404, "Check the id's spelling"),
        (f"/individual?id={'x' * 257}", 400, "That is not an id"),
        ("/static/..%2Fpages.py", 404, "There is no such page"),
    ):
        assert page.goto(path).status == status
        expect(page.locator("#message")).to_contain_text(text)


def test_an_open_page_follows_the_project_and_keeps_the_readers_place(page, project, redis):
    open_settled(page, project, "same")
    opener = page.locator("#chart-shares summary")
    opener.press("Enter")
    project.sent.append(play(project, len(project.sent) + 1))
    project.command("off", experiment="same", why="<i>Too</i> slow")
    expect(page.locator("#as-of")).to_contain_text(f"reach period {len(project.sent)}.")
    expect(page.locator("#history")).to_contain_text("Switched off: <i>Too</i> slow")
    for chart in ("#chart-shares", "#chart-lift"):  # A point a period, for each of the two arms.
        expect(page.locator(f"{chart} .scatterlayer .point")).to_have_count(2 * len(project.sent))
    expect(page.locator("#chart-shares table")).to_be_visible()
    expect(opener).to_be_focused()
    individual = f"{project.address}/individual?id=u1&experiment=same"
    project.wait_until(lambda: "while the experiment is off" in get(individual)[1])
    project.command("on", experiment="same")

    redis.kill()
    expect(page.locator("#problem h2")).to_have_text("Redis is away")
    expect(page.locator("#chart-shares")).to_be_visible()
    redis.start()
    expect(page.locator("#problem")).to_have_count(0)


def test_a_page_says_when_its_console_has_gone(page, project):
    with console_of(project.config_file(name=f"{project.name}-other")) as address:
        page.goto(address)
        expect(page.locator("#problem")).to_contain_text("This project has not started")
    expect(page.locator("#offline")).to_be_visible()
