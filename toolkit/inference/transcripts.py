"""Writing predictions that are texts: as lines, or as SubRip or WebVTT subtitles."""

import html
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

SUBTITLE_SUFFIXES = (".srt", ".vtt")
TEXT_SUFFIXES = (".txt", *SUBTITLE_SUFFIXES)


def subtitles(segments: Iterable[Mapping[str, Any]], suffix: str) -> Iterator[str]:
    is_vtt = suffix == ".vtt"
    if is_vtt:
        yield "WEBVTT\n\n"
    for number, own in enumerate(segments, 1):
        start, end = (_clock(own[key], "." if is_vtt else ",") for key in ("start", "end"))
        # A blank line or an arrow in the text would be read as the start of another cue.
        text = " ".join(own["text"].split())
        text = html.escape(text, quote=False) if is_vtt else text.replace("-->", "->")
        yield ("" if is_vtt else f"{number}\n") + f"{start} --> {end}\n{text}\n\n"


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


def lines(texts: Iterable[str | None]) -> Iterator[str]:
    """Yield one text as it is. Several get a line each, so that the lines match the inputs."""
    last, count = "", 0
    for count, text in enumerate(texts, 1):
        if count > 1:
            yield " ".join(last.splitlines()) + "\n"
        last = text or ""
    yield (last if count == 1 else " ".join(last.splitlines())) + "\n"
