"""Zero-shot classification, in which an entailment model judges a sentence about each label."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, PositiveInt

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.backends.early_answers import calibrated, is_answered
from toolkit.bundle.cascade import LAST_STAGE, NOVELTY_OUTPUT
from toolkit.data import Examples, class_indices
from toolkit.data.labels import label_names
from toolkit.errors import InputError
from toolkit.processors.raw_outputs import of_several_rows
from toolkit.processors.runner import BatchRunner, index_ranges
from toolkit.processors.text import OtherOutputs, TextProcessor
from toolkit.processors.tokenization import Row
from toolkit.tasks.common.call_forms import Call, CallForms, Keywords
from toolkit.tasks.common.classifier import top_classes
from toolkit.tasks.common.task import Answer, LabelMap, Prediction, softmax
from toolkit.tasks.common.text_task import TruncationOptions
from toolkit.tasks.text_classification import TextClassification

MAX_CANDIDATES = 1000

# The candidate labels for calibration texts that come with none.
_ANY_LABELS = ("positive", "politics", "science and technology")
_ROWS_AT_ONCE, _STAGE_TOKENS = 4096, 640
_LABELS_HINT = "Give candidate_labels (--candidate-labels), such as travel,cooking,politics."


def _split_labels(labels: Any) -> Any:
    if isinstance(labels, str):
        return [label.strip() for label in labels.split(",") if label.strip()]
    return labels.tolist() if hasattr(labels, "tolist") else labels


def _check_template(template: str) -> str:
    try:
        if template.format("a") != template.format("b"):
            return template
    except (LookupError, ValueError, AttributeError, TypeError):
        pass
    raise ValueError("It needs one {} where the label goes, and any other braces doubled")


class _Options(TruncationOptions):
    candidate_labels: Annotated[tuple[str, ...], BeforeValidator(_split_labels)] = ()
    hypothesis_template: Annotated[str, AfterValidator(_check_template)] = "This example is {}."
    multi_label: bool = False
    top_k: PositiveInt | None = None


class _Processor(TextProcessor):
    reads_pairs = False
    sample_pair = "This example is positive."

    def paired(self, texts: Sequence[str], options: _Options) -> tuple[list[Row], list[int]]:
        """Return a row for each text and label, and the indices of the truncated rows."""
        claims = [options.hypothesis_template.format(label) for label in options.candidate_labels]
        premises = [text for text in texts for _ in claims]
        return self.encoder.rows(premises, claims * len(texts), options.max_length, "only_first")

    def rows(self, examples: Examples) -> list[Row]:
        if examples.pairs and not examples.options.get("candidate_labels"):
            return super().rows(examples)
        options = _Options.of({"candidate_labels": _ANY_LABELS, **examples.options})
        return self.paired(examples.inputs, options)[0]


class _CallForms(CallForms):
    default_model = "bart-mnli"
    input_names = ("sequences", "inputs")
    renamed: ClassVar[dict[str, str]] = {"multi_class": "multi_label"}

    def parse(
        self, arguments: tuple[Any, ...], keywords: Keywords, is_one_input: Callable[[Any], bool]
    ) -> Call:
        if len(arguments) == 2:
            keywords["candidate_labels"] = arguments[1]
            arguments = arguments[:1]
        return super().parse(arguments, keywords, is_one_input)

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        labels, scores = ([own[key] for own in prediction["top"]] for key in ("label", "score"))
        return {"sequence": given, "labels": labels, "scores": scores}


class ZeroShot(TextClassification):
    """Pairs that come with no candidate labels are classified as they are."""

    name = "zero-shot-classification"
    processor_type = _Processor
    processor: _Processor
    call_forms = _CallForms()
    options = _Options
    sample_options: ClassVar[Mapping[str, Any]] = {"candidate_labels": _ANY_LABELS[:1]}
    compares_answers = takes_labels = labels_judge_outputs = True

    @cached_property
    def _entailment(self) -> int:
        for index, label in enumerate(self.labels or ()):
            if label.lower().startswith("entail"):
                return index
        progress.warn(
            f"No class of {self.info.name} is named entailment, so the last stands for it."
        )
        return self.class_count - 1

    def check(self) -> None:
        super().check()
        if self.class_count < 2:
            wanted = "scores for entailment and its opposite"
            raise self.wrong_output(str(self.info.main_output), wanted)

    @classmethod
    def check_examples(cls, examples: Examples) -> None:
        count = len(_Options.of(examples.options).candidate_labels)
        if count > MAX_CANDIDATES or not (count or examples.pairs):
            raise InputError(
                f"Zero-shot takes from 1 to {MAX_CANDIDATES:,} labels, and has {count:,}.",
                _LABELS_HINT,
            )

    def predict_part(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        options = _Options.of(examples.options)
        labels = options.candidate_labels
        if not labels and examples.pairs:
            found = super().predict_part(
                runner, replace(examples, options={"top_k": options.top_k})
            )
            return [own | {"stage": LAST_STAGE} for own in found] if self.info.cascade else found
        self.check_examples(examples)
        self.warn_of_pairs(runner, examples)
        if not self.info.cascade:
            return self._predict_by_model(runner, examples, options)
        early = self._predict_early(runner, examples, options)
        rest = examples.take([row for row in range(len(examples)) if row not in early])
        late = iter(self._predict_by_model(runner, rest, options) if len(rest) else ())
        return [
            early.get(row) or next(late) | {"stage": LAST_STAGE} for row in range(len(examples))
        ]

    def _predict_early(
        self, runner: BatchRunner, examples: Examples, options: _Options
    ) -> dict[int, Prediction]:
        """Return the predictions that a cascade's early stages are sure of, by row."""
        cascade, labels = self.info.cascade, options.candidate_labels
        assert cascade
        if self.cascade_options(examples.options) != cascade.options:
            runner.warn_once(
                f"The early stages of {self.info.name} were made for other labels or another "
                "template, so the full model gives every answer."
            )
            return {}
        found: dict[int, Prediction] = {}
        order, encoder = [sorted(labels).index(label) for label in labels], self.processor.encoder
        rows, cut = encoder.rows(examples.inputs, limit=options.max_length)
        for stage in cascade.stages:
            # A text that is too long is cut in another place beside each label.
            waiting = sorted(set(range(len(rows))) - found.keys() - set(cut))
            wanted = [spec.name for spec in self.info.components[stage.name].inputs]
            batches = encoder.batches([rows[row] for row in waiting], None, _STAGE_TOKENS, False)
            for indices, inputs in batches:
                outputs = runner.run_component(stage.name, {name: inputs[name] for name in wanted})
                logits = outputs[self.info.main_output.name].astype(np.float64)
                sure = np.flatnonzero(is_answered(stage, logits, outputs[NOVELTY_OUTPUT]))
                scores = softmax(calibrated(stage, logits[sure]))[:, order]
                for at, own in zip(
                    sure.tolist(), top_classes(scores, labels, options.top_k), strict=True
                ):
                    found[waiting[indices[at]]] = own | {"stage": stage.name}
        runner.note_answered(len(found))
        return found

    def _predict_by_model(
        self, runner: BatchRunner, examples: Examples, options: _Options
    ) -> list[Prediction]:
        labels = options.candidate_labels
        parts = index_ranges(len(examples), max(_ROWS_AT_ONCE // len(labels), 1))
        found = [self._logits(runner, examples.take(part), options) for part in parts]
        logits = np.concatenate([logits for logits, _ in found])
        entailed = logits[..., self._entailment]
        if options.multi_label or len(labels) == 1:
            contradicted = logits[..., -1 if self._entailment == 0 else 0]
            scores = softmax(np.stack([contradicted, entailed], axis=-1))[..., 1]
        else:
            scores = softmax(entailed)
        others = (more for _, part in found for more in part)
        classes = top_classes(scores, labels, options.top_k)
        return [own | more for own, more in zip(classes, others, strict=True)]

    def _logits(
        self, runner: BatchRunner, examples: Examples, options: _Options
    ) -> tuple[NDArray[Any], OtherOutputs]:
        """Return logits as examples x labels x classes, and each example's other outputs."""
        count, processor = len(options.candidate_labels), self.processor
        with runner.stage("preprocessing"):
            rows, cut = processor.paired(examples.inputs, options)
        limit = processor.encoder.limit(options.max_length)
        runner.note_truncated(len({index // count for index in cut}), limit)
        logits = np.empty((len(rows), self.class_count))
        others: dict[int, Prediction] = {}
        for indices, (output,), batch_others in processor.run(runner, rows, len(examples)):
            logits[list(indices)] = self.class_scores(output, "none")[: len(indices)]
            others.update(zip(indices, batch_others, strict=True))
        each = [of_several_rows([others[i] for i in own]) for own in index_ranges(len(rows), count)]
        return logits.reshape(len(examples), count, -1), each

    def why_no_stages(self, options: Mapping[str, Any]) -> str | None:
        if _Options.of(options).candidate_labels and not self.cascade_options(options):
            return "each of its labels is scored alone"
        if not self.cascade_options(options) or self.info.fixed_batch:
            return "that takes fixed --candidate-labels, and a model with a free batch size"
        return super().why_no_stages(options)

    def cascade_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        given = _Options.of(options)
        labels = sorted(given.candidate_labels)
        if given.multi_label or not 1 < len(set(labels)) == len(labels):
            return {}
        return {"candidate_labels": labels, "hypothesis_template": given.hypothesis_template}

    def stage_rows(self, examples: Examples) -> Iterator[Tensors]:
        if not self.cascade_options(examples.options):
            return super().stage_rows(examples)
        encoder = self.processor.encoder
        return (encoder.tensors([row]) for row in encoder.rows(examples.inputs)[0])

    def example_logits(self, runner: BatchRunner, examples: Examples) -> NDArray[Any] | None:
        if not (options := self.cascade_options(examples.options)):
            return None
        return self._logits(runner, examples, _Options.of(options))[0][..., self._entailment]

    def for_scoring(self, examples: Examples, label_map: LabelMap) -> Examples:
        if examples.pairs or _Options.of(examples.options).candidate_labels:
            return examples
        names = label_names(examples, label_map)
        if not 2 <= len(names) <= MAX_CANDIDATES:
            raise InputError(
                f"Zero-shot needs from 2 to {MAX_CANDIDATES:,} labels that are words, and "
                f"{examples.source} has {len(names):,}.",
                f"{_LABELS_HINT} Or name numbers with --label-map 0=negative,1=positive.",
            )
        return replace(examples, options={**examples.options, "candidate_labels": names})

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        if labels := _Options.of(examples.options).candidate_labels:
            return class_indices(examples, labels, len(labels), label_map)
        return super().expected(examples, label_map)

    def answer_space(self) -> object:
        return self.name

    def example_request(self) -> dict[str, Any]:
        parameters = {"candidate_labels": ["food", "travel"]}
        return {"instances": ["The soup was cold."], "parameters": parameters}

    def check_request(self, unused_keys: Sequence[str], options: Collection[str]) -> list[str]:
        return []
