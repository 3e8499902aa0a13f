"""Dividing the data into the rows to search on, to confirm on and to calibrate on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from toolkit.convert.engines.conversion import PARAGRAPH
from toolkit.data import DatasetSpec, Examples
from toolkit.errors import InputError, plural
from toolkit.models.engine_origin import EngineOrigin
from toolkit.tasks import Task
from toolkit.tasks.generation.generating import GeneratingTask
from toolkit.tuning.split import MIN_SAMPLES

# A shortlist is made from at least and at most this many prompts.
_MIN_PROMPTS, _MAX_PROMPTS = 50, 500
# A window of text counts as calibrated on if the calibration text has any such run of its words.
_MATCHED_WORDS = 20


@dataclass(frozen=True)
class EngineData:
    search: Sequence[int]
    confirm: Sequence[int]
    # The rows that were set aside to calibrate on, and what is calibrated on in words.
    calibration_rows: Sequence[int] = ()
    calibrated_on: str = "none"
    # How many rows were left out because the calibration data has them too.
    overlap: int = 0
    text: str = ""
    prompts: Sequence[Sequence[int]] = ()


def divided(
    origin: EngineOrigin, task: Task, examples: Examples, calibration: DatasetSpec | None, seed: int
) -> EngineData:
    digests = task.processor.digests(examples)
    # A copy is left out, so that none is in two parts.
    distinct = list({digests[row]: row for row in examples.random_order(seed)}.values())
    data, rows = EngineData((), ()), distinct
    count = min(len(rows) // 5, _MAX_PROMPTS) if origin.kind == "encoder-decoder" else 0
    if isinstance(task, GeneratingTask) and calibration:
        texts = origin.texts_in(replace(calibration, task_options=examples.options))
        rows = _without_overlap(task, examples, distinct, texts)
        overlap = len(distinct) - len(rows)
        data = replace(data, calibrated_on=calibration.short_name, overlap=overlap)
        if origin.kind == "decoder":
            data = replace(data, text=PARAGRAPH.join(texts))
        else:
            data = replace(data, prompts=_prompts(task, examples, texts))
    elif isinstance(task, GeneratingTask) and count >= _MIN_PROMPTS:
        aside, rows = rows[:count], rows[count:]
        prompts = _prompts(task, examples, examples.take(aside).inputs)
        words = f"{plural(count, 'row')} of the data"
        data = replace(data, calibration_rows=aside, calibrated_on=words, prompts=prompts)
    if isinstance(task, GeneratingTask) and data.prompts:
        # These have the words that ask for the task.
        asked = task.processor.tokenizer.decode_batch(data.prompts)
        data = replace(data, text=PARAGRAPH.join(asked))
    if len(rows) < MIN_SAMPLES:
        beside = " that --calibration does not hold too" if data.overlap else ""
        raise InputError(
            f"{examples.source} gives {plural(len(rows), 'different sample')}{beside}, and tuning "
            f"needs at least {MIN_SAMPLES}.",
            "Give other data to calibrate on." if data.overlap else "Give more data.",
        )
    return replace(data, search=rows[::2], confirm=rows[1::2])


def _without_overlap(
    task: GeneratingTask, examples: Examples, rows: Sequence[int], texts: Sequence[str]
) -> list[int]:
    known = {run for text in texts for run in _runs_of_words(text)}

    def text_of(given: str | Sequence[int]) -> str:
        return given if isinstance(given, str) else str(task.processor.tokenizer.decode(given))

    return [row for row in rows if known.isdisjoint(_runs_of_words(text_of(examples.inputs[row])))]


def _runs_of_words(text: str) -> set[int]:
    words = tuple(text.casefold().split())
    starts = range(max(len(words) - _MATCHED_WORDS + 1, 1))
    return {hash(words[start : start + _MATCHED_WORDS]) for start in starts}


def _prompts(task: GeneratingTask, examples: Examples, texts: Sequence[str]) -> list[list[int]]:
    spread = texts[:: -(-len(texts) // _MAX_PROMPTS)]
    found = task.prompts_of(Examples(examples.source, tuple(spread), options=examples.options))
    return [own for own in found if own]
