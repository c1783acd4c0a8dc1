import gc
import signal
import sys

from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption, HostOption, PortOption


def serve(
    config: ConfigOption = DEFAULT_CONFIG, port: PortOption = 8016, host: HostOption = "127.0.0.1"
) -> None:
    """Answer lookups over HTTP, in OpenFeature's OFREP. Also serves /healthz and /readyz."""
    from stream_rita.config import load_config
    from stream_rita.runtime.monitoring import set_up_logs
    from stream_rita.serve.lookup import serve_lookups

    loaded = load_config(config)
    set_up_logs(loaded.experiment.name)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has drained.
        signal.signal(number, lambda *_: sys.exit(0))
    gc.freeze()  # A full collection over everything imported would stall requests for tens of milliseconds.
    serve_lookups(loaded, host, port)
