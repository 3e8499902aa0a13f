"""The calls that an engine's candidates are timed on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit.benchmark.workload import Workload, write_calls
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.tasks import Answer


@dataclass(frozen=True)
class TypicalCall(Workload):
    """One whole call of the task, on the examples that come first, since a call takes long."""

    @property
    def is_one_call(self) -> bool:
        return True

    def write(self, folder: Path, bundle: Bundle, batch: int) -> Path:
        rows = [index % len(self.examples) for index in range(batch)]
        return write_calls(folder, [self.examples.take(rows)])


def by_typical_length(examples: Examples, answers: Sequence[Answer]) -> Examples:
    """Put first the examples whose answers are nearest to the mean length."""
    mean = sum(map(len, answers)) / len(answers)
    rows = sorted(range(len(answers)), key=lambda row: abs(len(answers[row]) - mean))
    return replace(examples, labels=None, label_places={}, kept=None).take(rows)


def continuations(windows: Examples, tokens: int) -> Examples:
    """Turn windows of text into prompts of up to so many tokens, with answers of just as many."""
    prompts = sorted((own[:tokens] for own in windows.inputs), key=len, reverse=True)
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return Examples(windows.source, tuple(prompts), options=options)
