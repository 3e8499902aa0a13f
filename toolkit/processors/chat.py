"""Turning a conversation into a prompt, with the model's own chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from toolkit.bundle import BundleInfo
from toolkit.errors import InputError, first_words

Messages = Sequence[Mapping[str, Any]]


def is_conversation(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and is_message(given[0])


def is_message(given: Any) -> bool:
    return isinstance(given, Mapping) and "role" in given


def render_chat(info: BundleInfo, messages: Messages) -> str:
    """Return the prompt that asks for the assistant's next message."""
    generation = info.generation
    if not (generation and generation.chat_template):
        raise InputError(
            f"{info.name} has no chat template, so it takes no messages.",
            "Give it a plain prompt, or use an instruction-tuned model.",
        )
    if not all(is_message(own) and isinstance(own.get("content"), str) for own in messages):
        raise InputError("Each message needs a role, and a text as its content.", "Correct them.")
    try:
        return str(
            _compiled(generation.chat_template).render(
                messages=messages, add_generation_prompt=True, **generation.special_tokens
            )
        )
    except Exception as error:
        raise InputError(
            f"The chat template of {info.name} failed: {first_words(error)}",
            "Check the messages' roles and their order.",
        ) from error


@cache
def _compiled(template: str) -> Any:
    """Compile a template in a sandbox, with the settings and functions that transformers gives."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **more: json.dumps(
        value, **{"ensure_ascii": False, **more}
    )
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    # transformers' own block only marks the assistant's text, for training.
    marks = r"({%-?\s*)(end)?generation(\s*-?%})"
    plain = re.sub(marks, lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", template)
    return environment.from_string(plain)
