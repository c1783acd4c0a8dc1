"""Recurrent individual treatment assignment on Kafka and Redis. These four names are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from stream_rita.core.errors import RitaError, Unavailable

__all__ = ["Arm", "Client", "RitaError", "Unavailable"]

if TYPE_CHECKING:
    from stream_rita.client import Client
    from stream_rita.core.state.lookup import Arm
else:

    def __getattr__(name: str) -> object:
        """Loads the client on first use, so that commands start without importing numpy or the drivers."""
        if name in __all__:
            return getattr(import_module("stream_rita.client"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
