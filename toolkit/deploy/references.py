"""Checking and splitting image references, and making names that are valid in one."""

import re

from toolkit.errors import InputError

# The grammar of the OCI distribution specification.
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_HOST = rf"(?:{_LABEL}(?:\.{_LABEL})+(?::[0-9]+)?|{_LABEL}:[0-9]+)"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<name>(?:{_HOST}/)?{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}))?(?P<digest>@sha256:[0-9a-f]{64})?"
)
_MAX_LENGTH = 512


def checked_reference(text: str, option: str, *, is_tag: bool = False) -> str:
    """Return `text` with its tag spelt out. A valid reference holds no Dockerfile syntax."""
    match = _REFERENCE.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if not match or len(match["name"]) > 255 or (is_tag and match["digest"]):
        raise InputError(
            f"{option} {text[:100]!r} is not a valid image name.",
            "Write [HOST/]NAME[:TAG], with NAME in lower-case letters, digits and . _ - /",
        )
    return text if match["tag"] or match["digest"] else f"{text}:latest"


def name_and_tag(reference: str) -> tuple[str, str]:
    match = _REFERENCE.fullmatch(reference)
    assert match
    return match["name"], match["tag"] or ""


def slug(*words: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", " ".join(words).lower()))[:100].strip("-")
