"""The errors that users see. Each message names the cause and the remedy."""


class RitaError(Exception):
    """Something a person has to fix. Commands print it without a traceback and exit."""


class Unavailable(RitaError):
    """A server did not answer, or refused for now. Trying again may work."""
