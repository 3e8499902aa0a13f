"""Texts and any labels in, scores out: a model of entailment judges a sentence about each label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, PositiveInt

from toolkit import progress
from toolkit.data import Examples, class_indices
from toolkit.data.labels import label_names
from toolkit.errors import InputError
from toolkit.tasks.base import Answer, LabelMap, Options, Prediction, softmax
from toolkit.tasks.classify import ranked
from toolkit.tasks.encoding import Row
from toolkit.tasks.engine import Engine
from toolkit.tasks.raw_outputs import of_several_rows
from toolkit.tasks.text import CutOptions
from toolkit.tasks.text_classification import TextClassification

MAX_CANDIDATES = 1000

# For calibration texts that come with none.
_ANY_LABELS = ("positive", "politics", "science and technology")
_ROWS_AT_ONCE = 4096
_NAME_THEM = "Give candidate_labels (--candidate-labels), such as travel,cooking,politics."


def _split(labels: Any) -> Any:
    if isinstance(labels, str):
        return [label.strip() for label in labels.split(",") if label.strip()]
    return labels.tolist() if hasattr(labels, "tolist") else labels


def _with_a_place(template: str) -> str:
    try:
        if template.format("a") != template.format("b"):
            return template
    except (LookupError, ValueError, AttributeError, TypeError):
        pass
    raise ValueError("It needs one {} where the label goes, and any other braces doubled")


class _Options(CutOptions):
    candidate_labels: Annotated[tuple[str, ...], BeforeValidator(_split)] = ()
    hypothesis_template: Annotated[str, AfterValidator(_with_a_place)] = "This example is {}."
    multi_label: bool = False
    top_k: PositiveInt | None = None


class ZeroShot(TextClassification):
    """Pairs that come with no candidate labels are classified as they are."""

    name = "zero-shot-classification"
    options: ClassVar[type[Options]] = _Options
    compares_answers = True
    _question = "This example is positive."

    @cached_property
    def _entailment(self) -> int:
        names = [label.lower() for label in self.labels or ()]
        for index, name in enumerate(names):
            if name.startswith("entail"):
                return index
        progress.warn(
            f"No class of {self.info.name} is named entailment, so the last stands for it."
        )
        return self.class_count - 1

    @classmethod
    def check_asked(cls, examples: Examples) -> None:
        count = len(_Options.of(examples.options).candidate_labels)
        if count > MAX_CANDIDATES or not (count or examples.pairs):
            raise InputError(
                f"Zero-shot takes from 1 to {MAX_CANDIDATES:,} labels, and has {count:,}.",
                _NAME_THEM,
            )

    def check(self) -> None:
        super().check()
        if self.class_count < 2:
            raise self._unfit(str(self.info.main_output), "scores for entailment and its opposite")

    def _predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        options = _Options.of(examples.options)
        labels = options.candidate_labels
        if not labels and examples.pairs:
            return super()._predict(engine, replace(examples, options={"top_k": options.top_k}))
        self.check_asked(examples)
        self._mind_pairs(engine, examples)
        step, places = max(_ROWS_AT_ONCE // len(labels), 1), range(len(examples))
        parts = (examples.take(places[start : start + step]) for start in places[::step])
        found = [self._logits(engine, part, options) for part in parts]
        logits = np.concatenate([own for own, _ in found])
        entailed = logits[..., self._entailment]
        if options.multi_label or len(labels) == 1:
            contradicted = logits[..., -1 if self._entailment == 0 else 0]
            scores = softmax(np.stack([contradicted, entailed], axis=-1))[..., 1]
        else:
            scores = softmax(entailed)
        others = (more for _, own in found for more in own)
        tops = ranked(scores, labels, options.top_k)
        return [own | more for own, more in zip(tops, others, strict=True)]

    def _logits(
        self, engine: Engine, examples: Examples, options: _Options
    ) -> tuple[Any, list[Prediction]]:
        """Examples x labels x the model's classes, and each example's other outputs."""
        count = len(options.candidate_labels)
        with engine.stage("preprocessing"):
            rows, cut = self._paired(examples.inputs, options)
        engine.note_cut(
            len({place // count for place in cut}), self.encoder.limit(options.max_length)
        )
        logits = np.empty((len(rows), self.class_count))
        others: list[Prediction] = [{}] * len(rows)
        for places, (output,) in self._outputs(engine, rows, examples, others=others):
            logits[list(places)] = self._scores(output, "none")[: len(places)]
        each = [of_several_rows(others[at : at + count]) for at in range(0, len(rows), count)]
        return logits.reshape(len(examples), count, -1), each

    def _paired(self, texts: Sequence[str], options: _Options) -> tuple[list[Row], list[int]]:
        claims = [options.hypothesis_template.format(own) for own in options.candidate_labels]
        premises = [text for text in texts for _ in claims]
        return self.encoder.rows(premises, claims * len(texts), options.max_length, "only_first")

    def _rows(self, examples: Examples) -> list[Row]:
        given: Mapping[str, Any] = examples.options
        if examples.pairs and not given.get("candidate_labels"):
            return super()._rows(examples)
        options = _Options.of({"candidate_labels": _ANY_LABELS, **given})
        return self._paired(examples.inputs, options)[0]

    def write_sample(
        self, folder: Path, count: int, length: int | None
    ) -> tuple[Path, dict[str, Any]]:
        return super().write_sample(folder, count, length)[0], {"candidate_labels": _ANY_LABELS[:1]}

    def posed(self, examples: Examples, label_map: LabelMap) -> Examples:
        if examples.pairs or _Options.of(examples.options).candidate_labels:
            return examples
        names = label_names(examples, label_map)
        if not 2 <= len(names) <= MAX_CANDIDATES:
            raise InputError(
                f"Zero-shot needs from 2 to {MAX_CANDIDATES:,} labels that are words, and "
                f"{examples.source} has {len(names):,}.",
                f"{_NAME_THEM} Or name numbers with --label-map 0=negative,1=positive.",
            )
        return replace(examples, options={**examples.options, "candidate_labels": names})

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        if labels := _Options.of(examples.options).candidate_labels:
            return class_indices(examples, labels, len(labels), label_map)
        return super().expected(examples, label_map)

    @property
    def takes_labels(self) -> bool:
        return True

    @property
    def labels_judge_outputs(self) -> bool:
        return True

    def scale(self) -> object:
        return self.name
