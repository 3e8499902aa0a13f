"""The names under which models are served."""

import re

from toolkit.errors import InputError

MODEL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def served_name(name: str) -> str:
    """Return the name that a model is served under by default."""
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[:128] or "model"


def check_served_name(name: object) -> None:
    if not (isinstance(name, str) and MODEL_NAME.fullmatch(name)):
        raise InputError(
            f"{str(name)[:200]!r} cannot be a served model's name.",
            "Use up to 128 letters, digits and _ . -",
        )
