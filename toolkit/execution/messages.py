"""The messages between a process and its worker, each a JSON object on one line.

The worker receives {"call": "module:function", "arguments": {...}}. It replies with any number of
{"progress": [method, ...]}, and then one {"result": ...} or {"error": [class, message, hint]}.
A function's annotations say how its arguments and its result are encoded.
"""

import inspect
import json
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter

Message = dict[str, Any]


@cache
def _adapter(function: Callable[..., Any], name: str) -> TypeAdapter[Any]:
    # The one-item tuple lets the configuration apply to dataclasses and models alike.
    wrapped: Any = tuple[get_type_hints(function)[name]]  # type: ignore[misc]
    return TypeAdapter(wrapped, config=ConfigDict(arbitrary_types_allowed=True))


def encode_value(function: Callable[..., Any], name: str, value: object) -> Any:
    return _adapter(function, name).dump_python((value,))[0]


def decode_value(function: Callable[..., Any], name: str, value: object) -> Any:
    return _adapter(function, name).validate_python((value,))[0]


def encode_call(function: Callable[..., Any], *args: object, **kwargs: object) -> Message:
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    return {
        "call": f"{function.__module__}:{function.__name__}",
        "arguments": {name: encode_value(function, name, value) for name, value in given.items()},
    }


def decode_call(message: Message) -> tuple[Callable[..., Any], dict[str, Any]]:
    module, name = message["call"].split(":")
    function = getattr(import_module(module), name)
    return function, {k: decode_value(function, k, v) for k, v in message["arguments"].items()}


def to_line(message: Message) -> bytes:
    # The standard encoder, unlike pydantic's, carries NaN and file names that are not UTF-8.
    return json.dumps(message, default=str).encode() + b"\n"
