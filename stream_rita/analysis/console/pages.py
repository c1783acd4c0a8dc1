"""The console's pages and downloads."""

import asyncio
import threading
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from stream_rita.analysis.console import charts, overview, past
from stream_rita.analysis.console.analyst import Analyst
from stream_rita.analysis.console.rejections import REMEDIES
from stream_rita.analysis.console.rendering import render
from stream_rita.analysis.console.studies import zipped_export
from stream_rita.analysis.console.watcher import View, Watcher
from stream_rita.analysis.report import page as report
from stream_rita.backends.connection import Connection
from stream_rita.backends.individuals import look_for
from stream_rita.core.errors import RitaError
from stream_rita.core.events.fields import Refused, individual_of
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.state import explaining
from stream_rita.core.state.profile import profiles_of
from stream_rita.runtime.children import in_child
from stream_rita.runtime.scratch import scratch_folder

_CHUNK_BYTES = 1024 * 1024


class _NoPage(Exception):
    """Holds what to say in place of the page that was asked for."""

    def __init__(self, status: HTTPStatus, heading: str = "", text: str = "") -> None:
        self.status, self.heading, self.text = status, heading, text


class Pages:
    """Answers from what the watcher and the analyst hold. Only an individual's page asks Redis."""

    def __init__(
        self, connection: Connection, watcher: Watcher, analyst: Analyst, stopping: threading.Event
    ) -> None:
        self._connection, self._stopping = connection, stopping
        self._watcher, self._analyst = watcher, analyst
        # One of each at a time: matplotlib is not safe across threads, and an export takes much memory.
        self._reporting, self._exporting = asyncio.Lock(), asyncio.Lock()
        self.routes = [
            web.get("/", self._front),
            web.get("/experiments/{name}", self._experiment),
            web.get("/experiments/{name}/report.html", self._report),
            web.get("/experiments/{name}/export.{suffix:csv|parquet}.zip", self._export, allow_head=False),
            web.get("/individual", self._individual),  # An id such as ".." could not be part of a path.
        ]

    @web.middleware
    async def explain_failures(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except _NoPage as error:
            reason = error
        except web.HTTPNotFound:
            reason = _NoPage(HTTPStatus.NOT_FOUND, "There is no such page", "Check the address.")
        except RitaError as error:
            reason = _NoPage(HTTPStatus.SERVICE_UNAVAILABLE, "This cannot be shown now", str(error))
        return self._page("message.html", reason.status, heading=reason.heading, text=reason.text)

    async def _front(self, request: web.Request) -> web.Response:
        view, search = self._view(), request.query.get("q", "")
        everything = overview.overviews(view, self._analyst)
        return self._page(
            "front.html",
            view=view,
            search=search,
            total=len(everything),
            experiments=[each for each in everything if each.matches(search)],
            concerns=overview.stream_concerns(view),
            rejections=overview.rejections(view),
            remedies=REMEDIES,
            last_close_s=max((each.lifecycle.boundary_s or 0 for each in everything), default=0),
            next_close_s=min(filter(None, (each.next_close_s for each in everything)), default=None),
        )

    async def _experiment(self, request: web.Request) -> web.Response:
        one = overview.overview_of(self._view(), self._analyst, self._lifecycle(request))
        return self._page(
            "experiment.html",
            one=one,
            report=report.parts_of(one.study.findings, figures={}) if one.study else None,
            charts=charts.of_experiment(one.study.findings, one.study.progress.trend) if one.study else [],
            causes=explaining.OUTSIDE_CAUSES,
        )

    async def _individual(self, request: web.Request) -> web.Response:
        self._view()
        if (problem := self._watcher.problem) and problem.kind == "redis":
            raise _NoPage(HTTPStatus.SERVICE_UNAVAILABLE)  # Asking would only wait for a timeout.
        try:
            individual = individual_of(request.query.get("id", ""))
        except Refused as refused:
            raise _NoPage(HTTPStatus.BAD_REQUEST, "That is not an id", refused.problem.detail) from None
        return await asyncio.to_thread(self._individual_page, individual, request.query.get("experiment"))

    def _individual_page(self, individual: str, experiment: str | None) -> web.Response:
        status, header, record = look_for(self._connection, individual)
        profiles = profiles_of(header.state, individual, record) if record else {}
        if not (record and profiles):
            text = f"They are not enrolled: {explaining.NOT_ENROLLED[status]}"
            raise _NoPage(HTTPStatus.NOT_FOUND, f"{individual} is in no experiment", text)
        profile = profiles.get(experiment or "") or next(iter(profiles.values()))
        lifecycle = header.state.timeline.of(profile.experiment)
        study = self._analyst.study_of(lifecycle)
        rows = (
            past.rows_of(study.progress.rows, record, study.lifecycle.arm_names, profile.period)
            if study
            else []
        )
        return self._page(
            "individual.html",
            profile=profile,
            profiles=profiles,
            not_in=experiment if experiment not in profiles else None,
            others=[each.name for each in header.state.timeline.live if each.name not in profiles],
            why=explaining.why_of(profile),
            estimates=explaining.estimates_of(profile),
            rows=rows,
            is_cut=profile.period - profile.first_period >= past.MOST_PERIODS,
            default_arms={name: header.state.timeline.of(name).experiment.default_arm for name in profiles},
            is_behind=self._analyst.is_behind(lifecycle),
            charts=charts.of_individual(rows, lifecycle.arm_names),
        )

    async def _report(self, request: web.Request) -> web.Response:
        lifecycle = self._lifecycle(request)
        if (study := self._analyst.study_of(lifecycle)) is None:
            raise _NoPage(HTTPStatus.NOT_FOUND, "There is no report yet", "It comes after the first close.")
        async with self._reporting:
            text = await asyncio.to_thread(report.render, study.findings)
        return web.Response(text=text, content_type="text/html", headers=_saved_as(f"{lifecycle.name}.html"))

    async def _export(self, request: web.Request) -> web.StreamResponse:
        name, suffix = self._lifecycle(request).name, request.match_info["suffix"]
        with scratch_folder() as scratch:
            work = partial(zipped_export, self._connection.config, name, suffix, scratch / "export.zip")
            async with self._exporting:
                if request.transport is None:  # They gave up while an earlier export ran.
                    raise web.HTTPRequestTimeout
                (zipped,) = await asyncio.to_thread(lambda: list(in_child(work, self._stopping)))
            response = web.StreamResponse(headers=_saved_as(f"{name}.{suffix}.zip"))
            response.content_type, response.content_length = "application/zip", zipped.stat().st_size
            # A FileResponse would open the file after this has returned, and removed it.
            with zipped.open("rb") as file, suppress(ConnectionError):
                await response.prepare(request)
                while chunk := file.read(_CHUNK_BYTES):
                    await response.write(chunk)
        return response

    def _view(self) -> View:
        if (view := self._watcher.view) is None:
            raise _NoPage(HTTPStatus.SERVICE_UNAVAILABLE)  # Every page shows the watcher's problem.
        return view

    def _lifecycle(self, request: web.Request) -> Lifecycle:
        name = request.match_info["name"]
        if (lifecycle := self._view().timeline.lifecycles.get(name)) is None:
            text = "Check the address. If it is new in the project's file, run `stream-rita apply`."
            raise _NoPage(HTTPStatus.NOT_FOUND, f"There is no experiment {name[:100]}", text)
        return lifecycle

    def _page(self, template: str, status: HTTPStatus = HTTPStatus.OK, **values: Any) -> web.Response:
        watcher, project = self._watcher, self._connection.config.name
        text = render(
            template, {"project": project, "view": watcher.view, "problem": watcher.problem} | values
        )
        return web.Response(
            body=text.encode(errors="replace"), status=status, content_type="text/html", charset="utf-8"
        )


def _saved_as(name: str) -> dict[str, str]:
    """An experiment's name has only letters, digits, - and _, so it needs no escaping."""
    return {"Content-Disposition": f'attachment; filename="{name}"'}
