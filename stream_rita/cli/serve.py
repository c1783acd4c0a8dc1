"""The `serve` command."""

import gc
import threading

from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption, HostOption, PortOption


def serve(
    config: ConfigOption = DEFAULT_CONFIG, port: PortOption = 8016, host: HostOption = "127.0.0.1"
) -> None:
    """Answer lookups over HTTP, in OpenFeature's OFREP. Also serves /v1/events, /healthz and /readyz."""
    from stream_rita.config import load_config
    from stream_rita.runtime.logs import set_up_logs
    from stream_rita.runtime.process import stop_on_signals
    from stream_rita.serve.service import serve_lookups

    loaded, stopping = load_config(config), threading.Event()
    set_up_logs(loaded.name)
    stop_on_signals(stopping)
    gc.freeze()  # Scanning every imported object for garbage would stall requests for tens of milliseconds.
    serve_lookups(loaded, host, port, stopping)
