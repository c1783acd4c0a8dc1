"""Sets the format of a service's logs."""

import multiprocessing
import sys

import structlog


def set_up_logs(project: str) -> None:
    """Logs go to standard error: one JSON object a line, or aligned text on a terminal."""
    # Under `run`, several services share the output, and each has a process with its name.
    service = {"service": multiprocessing.current_process().name} if multiprocessing.parent_process() else {}

    def name_project(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
        # As in the metrics, what belongs to no experiment has the project's name in both fields.
        return {**event, **service, "project": project, "experiment": event.get("experiment") or project}

    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            name_project,
            structlog.processors.format_exc_info,  # Without local variables, which hold users' data.
            structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
