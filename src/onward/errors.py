"""The errors that Onward raises on purpose. Each message is one line with cause and remedy."""


class OnwardError(Exception):
    """Onward cannot go on. The command exits 1."""


class RefusedError(OnwardError):
    """Onward refused before training and changed nothing. The command exits 2."""


class ConfigError(RefusedError, ValueError):
    """The config cannot be used as it is."""


def one_line(error: BaseException) -> str:
    """Name any exception and its message on a single line."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
