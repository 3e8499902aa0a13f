"""Errors that have an HTTP status of their own."""

from toolkit.errors import InputError, SystemFault, ToolkitError


class Unauthorized(InputError):
    status = 401


class Forbidden(InputError):
    status = 403


class NotFound(InputError):
    status = 404


class Overloaded(SystemFault):
    status = 429


class Unavailable(SystemFault):
    status = 503


def status_of(error: ToolkitError) -> int:
    return getattr(error, "status", 400 if isinstance(error, InputError) else 500)
