"""Classification of texts, or of pairs of texts."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

from toolkit.data import Examples
from toolkit.data.tables import name_key
from toolkit.data.unused_names import listed
from toolkit.errors import InputError
from toolkit.processors.base import Processor
from toolkit.processors.runner import BatchRunner
from toolkit.processors.text import TextProcessor
from toolkit.processors.tokenization import Row
from toolkit.tasks.common.call_forms import Call, CallForms, Keywords
from toolkit.tasks.common.classifier import (
    Classifier,
    ClassifierHead,
    RankOptions,
    labels_and_scores,
)
from toolkit.tasks.common.task import Options, Prediction
from toolkit.tasks.common.text_task import TextTask, TruncationOptions


class ClassifierOptions(RankOptions, TruncationOptions):
    pass


class SequenceHead(ClassifierHead):
    loader = "AutoModelForSequenceClassification"
    architectures = other_architectures = ("ForSequenceClassification",)


class _Processor(TextProcessor):
    def keys_read(self, keys: Sequence[str]) -> list[str]:
        try:
            read = super().keys_read(keys)
        except InputError:
            _refuse_query(keys, "An instance")
            raise
        if len(read) == 1:
            _refuse_query((key for key in keys if key not in read), "An instance")
        return read


class TextClassificationCalls(CallForms):
    default_model = "distilbert-sst2"
    own_options = ("return_all_scores",)

    def task_options(self, options: Keywords) -> Keywords:
        top_k = options.get("top_k", None if options.get("return_all_scores") else 1)
        return super().task_options(options) | {"top_k": top_k}

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        if "top_k" in options:
            return labels_and_scores(prediction["top"])
        if options.get("return_all_scores"):
            return labels_and_scores(sorted(prediction["top"], key=lambda entry: entry["index"]))
        return {"label": prediction["label"], "score": prediction["score"]}

    def results(self, results: list[Any], call: Call, keywords: Keywords) -> Any:
        if call.is_single and isinstance(call.source[0], str) and "top_k" not in keywords:
            return results
        return super().results(results, call, keywords)


class TextClassification(Classifier, TextTask):
    name = "text-classification"
    processor_type: ClassVar[type[Processor]] = _Processor
    head = SequenceHead()
    call_forms: ClassVar[CallForms] = TextClassificationCalls()
    options: ClassVar[type[Options]] = ClassifierOptions
    metrics = ("accuracy",)
    # The options that `predict_part` reads. Zero-shot calls it with these, and not with its own.
    _classifier_options: ClassVar[type[ClassifierOptions]] = ClassifierOptions

    def predict_part(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        options = self._classifier_options.of(examples.options)
        rows, cut = self._rows(runner, examples, options)
        predictions = self._classified(runner, rows, len(examples), options)
        return runner.with_token_counts(predictions, [len(row.ids) for row in rows], cut)

    def _rows(
        self, runner: BatchRunner, examples: Examples, options: TruncationOptions
    ) -> tuple[list[Row], list[int]]:
        encoder = self.processor.encoder
        limit = encoder.limit(options.max_length)
        with runner.stage("preprocessing"):
            rows, cut = encoder.rows(examples.inputs, examples.pairs, limit, options.truncation)
        runner.note_truncated(len(cut), limit)
        return rows, cut

    def _classified(
        self, runner: BatchRunner, rows: Sequence[Row], example_count: int, options: RankOptions
    ) -> list[Prediction]:
        predictions: list[Prediction] = [{}] * len(rows)
        for indices, (output,), others in self.processor.run(runner, rows, example_count):
            classes = self.classify(output, options)
            for index, own, more in zip(indices, classes, others, strict=False):
                predictions[index] = own | more
        return predictions

    def can_do(self, task: str) -> bool:
        return super().can_do(task) or (task == "reranking" and self._is_single_score)

    def check_request(self, unused_keys: Sequence[str], options: Collection[str]) -> list[str]:
        _refuse_query(unused_keys, "The request")
        return []


def _refuse_query(unused_keys: Iterable[str], where: str) -> None:
    """Raise if a query is unused, because a reranker's scores would then mean nothing."""
    if queries := [key for key in unused_keys if name_key(key) == "query"]:
        raise InputError(
            f"{where} has {listed(queries)}, which the model would not see.",
            'Send each pair of texts as an instance {"text": ..., "text_pair": ...}.',
        )
