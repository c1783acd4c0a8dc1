import gc
import signal

from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption, HostOption, PortOption


def worker(
    config: ConfigOption = DEFAULT_CONFIG, port: PortOption = 9464, host: HostOption = "127.0.0.1"
) -> None:
    """Run the experiment, or stand by. Serves /metrics, /healthz and /readyz."""
    from stream_rita.backends.config import load_config
    from stream_rita.worker.metrics import WorkerCollector
    from stream_rita.worker.monitoring import serve_monitoring, set_up_logs
    from stream_rita.worker.service import Worker

    service = Worker(load_config(config))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: service.stopping.set())
    set_up_logs(service.config.experiment.name)
    serve_monitoring(host, port, WorkerCollector(service), service)
    # A batch is thousands of short-lived objects with no cycles, which the default would scan many times.
    gc.set_threshold(200_000)
    service.run()
