"""The sides and the inputs of the benchmarks of speech and text generation."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.ratios import PROGRAMS
from common.running import Running, running
from common.sides import python_in_build

import toolkit
from toolkit.tasks import task_of

PROMPT_TOKENS = 128
# A prompt that is to be quoted ends with so many of its own first tokens.
_CUE_TOKENS = 8
# The threads of toolkit's worker may spin for a moment after its answer.
_SETTLE_SECONDS = 0.15


@dataclass(frozen=True)
class GenerationSide:
    # The name after `with_` of a function in programs/run_generation.py.
    kind: str
    model: Path
    # The backend whose build it runs in. toolkit runs as it was installed, with its own worker.
    build: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def running(self, work: Path) -> Iterator[Running]:
        python = python_in_build(self.build) if self.build else [sys.executable]
        arguments = PROGRAMS / "run_generation.py", self.kind, self.model, json.dumps(self.settings)
        with running([*python, *arguments], work / "generation.log") as own:
            yield own


def timed(side: Running, inputs: list[str], work: Path) -> tuple[float, list[str]]:
    """Return the seconds that a side takes for some inputs, and its answers."""
    seconds = side.save_answers(inputs, file := work / "answers.json")
    time.sleep(_SETTLE_SECONDS)
    return seconds, json.loads(file.read_text())


def wikitext_prompts(data: Path, count: int, *, to_quote: bool = False) -> list[str]:
    """Return prompts of 128 tokens, from paragraphs that are spread over WikiText's test set."""
    tokenizer = task_of(toolkit.get("smollm2-135m").bundle).processor.tokenizer
    lines = (data / "wikitext/test.txt").read_text().splitlines()
    long = [own.ids for own in tokenizer.encode_batch(lines) if len(own.ids) >= PROMPT_TOKENS]
    paragraphs = long[:: len(long) // count][:count]
    if to_quote:
        cue = tokenizer.encode("\n\nThe same text again:\n\n").ids
        kept = PROMPT_TOKENS - len(cue) - _CUE_TOKENS
        paragraphs = [[*own[:kept], *cue, *own[:_CUE_TOKENS]] for own in paragraphs]
    return tokenizer.decode_batch([own[:PROMPT_TOKENS] for own in paragraphs])


def ntrex_rows(data: Path) -> list[dict[str, str]]:
    return list(map(json.loads, (data / "ntrex/en-de.jsonl").read_text().splitlines()))
