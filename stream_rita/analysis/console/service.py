"""Puts the console together: its background threads, its routes and its files."""

import asyncio
import gzip
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from stream_rita.analysis.console import access
from stream_rita.analysis.console.analyst import Analyst
from stream_rita.analysis.console.pages import Pages
from stream_rita.analysis.console.watcher import Watcher
from stream_rita.backends.connection import Connection
from stream_rita.config import Config
from stream_rita.runtime.http import serve_http
from stream_rita.runtime.monitoring import probe_answer
from stream_rita.runtime.scratch import scratch_folder

MOST_CONNECTIONS = 512


def serve_console(config: Config, listener: socket.socket, stopping: threading.Event) -> None:
    """Returns once `stopping` is set. The listener comes from `access.listen_safely`."""
    watcher = Watcher(config)
    # It is not waited for, because it can be seconds into a request to a server that is away.
    threading.Thread(target=watcher.run, args=(stopping,), daemon=True).start()
    with scratch_folder() as folder, ThreadPoolExecutor(1) as pool:
        analyst = Analyst(config, watcher, folder)
        analysing = pool.submit(analyst.run, stopping)
        analysing.add_done_callback(lambda _: stopping.set())  # A failure must not leave old findings up.
        try:
            app = _app(config, Pages(Connection(config), watcher, analyst, stopping), _static_files(folder))
            asyncio.run(serve_http(app, listener, MOST_CONNECTIONS, stopping))
        finally:
            stopping.set()
        analysing.result()


def _static_files(folder: Path) -> dict[str, Path]:
    """By name. aiohttp sends the .gz beside a file, which for Plotly is under a third of the size."""
    plotly, script = folder / "plotly.min.js", get_plotlyjs().encode()
    plotly.write_bytes(script)
    plotly.with_suffix(".js.gz").write_bytes(gzip.compress(script, compresslevel=4))
    return {path.name: path for path in (plotly, *Path(__file__).with_name("static").iterdir())}


def _app(config: Config, pages: Pages, files: dict[str, Path]) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        """It does not depend on Kafka or Redis, since the console is where one learns that they are away."""
        return probe_answer(True)

    async def static(request: web.Request) -> web.FileResponse:
        if (path := files.get(request.match_info["file"])) is None:
            raise web.HTTPNotFound
        return web.FileResponse(path, headers={"Cache-Control": "no-cache"})  # Kept, and checked by its ETag.

    app = web.Application(middlewares=[access.gate(config.console.password), pages.explain_failures])
    app.on_response_prepare.append(access.add_headers)
    app.add_routes(
        [
            *pages.routes,
            web.get("/static/{file}", static),
            *(web.get(probe, health) for probe in access.PROBES),
        ]
    )
    return app
