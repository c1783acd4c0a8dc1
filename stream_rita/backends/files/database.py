"""A scratch DuckDB database that installs nothing and keeps time in UTC."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb


@contextmanager
def database(*, frugal: bool = False) -> Iterator[duckdb.DuckDBPyConnection]:
    """With `frugal`, it uses two threads and 512 MB of memory, and spills the rest to disk."""
    with tempfile.TemporaryDirectory(prefix="stream-rita-") as scratch:
        config: dict[str, str | bool | int | float | list[str]] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": scratch,
        }
        with duckdb.connect(
            config=config | ({"memory_limit": "512MB", "threads": 2} if frugal else {})
        ) as db:
            yield db.execute(
                "SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET enable_progress_bar = false"
            )
