"""The server's own errors, and the HTTP and gRPC status of any error."""

from toolkit.errors import InputError, SystemFault, ToolkitError
from toolkit.protocol.tensors import TooLarge


class Unauthorized(InputError):
    """The API key is missing or wrong."""


class Forbidden(InputError):
    """The server's settings do not allow the request."""


class NotFound(InputError):
    """There is no such model or version."""


class Overloaded(SystemFault):
    """The model's queue is full."""


class Unavailable(SystemFault):
    """The server or a worker is starting, stopping or down."""


_STATUSES = {
    Unauthorized: (401, "UNAUTHENTICATED"),
    Forbidden: (403, "PERMISSION_DENIED"),
    NotFound: (404, "NOT_FOUND"),
    TooLarge: (413, "RESOURCE_EXHAUSTED"),
    Overloaded: (429, "RESOURCE_EXHAUSTED"),
    Unavailable: (503, "UNAVAILABLE"),
}


def status_of(error: ToolkitError) -> tuple[int, str]:
    """Return an error's HTTP status and the name of its gRPC status code."""
    general = (400, "INVALID_ARGUMENT") if isinstance(error, InputError) else (500, "INTERNAL")
    return _STATUSES.get(type(error), general)
