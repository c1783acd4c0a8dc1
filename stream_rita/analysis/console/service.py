"""Puts the console together: its background threads, its routes and its files."""

import asyncio
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

from aiohttp import web

from stream_rita.analysis.console import access
from stream_rita.analysis.console.analyst import Analyst
from stream_rita.analysis.console.pages import Pages
from stream_rita.analysis.console.watcher import Watcher
from stream_rita.backends.connection import Connection
from stream_rita.config import Config
from stream_rita.runtime.http import serve_http
from stream_rita.runtime.monitoring import probe_answer

MOST_CONNECTIONS = 512
_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()} | {
    "plotly.min.js": Path(str(files("plotly") / "package_data" / "plotly.min.js"))
}


def serve_console(config: Config, listener: socket.socket, stopping: threading.Event) -> None:
    """Returns once `stopping` is set. The listener comes from `access.listen_safely`."""
    connection = Connection(config)
    watcher = Watcher(connection)
    # It is not waited for, because it can be seconds into a request to a server that is away.
    threading.Thread(target=watcher.run, args=(stopping,), daemon=True).start()
    with tempfile.TemporaryDirectory(prefix="stream-rita-") as folder, ThreadPoolExecutor(1) as pool:
        analyst = Analyst(config, watcher, Path(folder))
        analysing = pool.submit(analyst.run, stopping)
        analysing.add_done_callback(lambda _: stopping.set())  # A failure must not leave old findings up.
        try:
            app = _app(config, Pages(connection, watcher, analyst, stopping))
            asyncio.run(serve_http(app, listener, MOST_CONNECTIONS, stopping))
        finally:
            stopping.set()
        analysing.result()


def _app(config: Config, pages: Pages) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        """It does not depend on Kafka or Redis, since the console is where one learns that they are away."""
        return probe_answer(True)

    async def static(request: web.Request) -> web.FileResponse:
        if (path := _FILES.get(request.match_info["file"])) is None:
            raise web.HTTPNotFound
        return web.FileResponse(path, headers={"Cache-Control": "no-cache"})  # Kept, and checked by its ETag.

    app = web.Application(middlewares=[access.gate(config.console.password), pages.explain_failures])
    app.on_response_prepare.append(access.add_headers)
    app.add_routes([*pages.routes, web.get("/static/{file}", static), web.get(access.PROBE, health)])
    return app
