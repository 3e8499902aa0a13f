"""What the load generator needs from a client of the Open Inference Protocol."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from toolkit.backends import Tensors
from toolkit.errors import InputError, SystemFault

# A function that sends one request. It returns None, or the reason that the request failed.
Call = Callable[[], Awaitable[str | None]]


class Client(Protocol):
    protocol: str

    async def ready_models(self) -> list[str]: ...
    async def model_metadata(self, name: str) -> dict[str, Any]: ...
    async def prepare_call(self, name: str, inputs: Tensors) -> Call:
        """Encode an inference request, and return a function that sends it. It has worked once."""

    async def close(self) -> None: ...


def unreachable_error(url: str, cause: str) -> SystemFault:
    return SystemFault(
        f"{url} does not answer: {cause.rstrip('.')}.", "Check that the server is up, and its port."
    )


def refused_error(what: str, cause: str) -> InputError:
    return InputError(
        f"The server refused {what}: {cause.rstrip('.')}.",
        "Check the model's name, --api-key, and the inputs' --shape.",
    )
