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
from toolkit.tasks.common.call_forms import Call, CallForms, Keywords
from toolkit.tasks.common.classifier import (
    Classifier,
    ClassifierHead,
    RankOptions,
    labels_and_scores,
)
from toolkit.tasks.common.task import Options, Prediction
from toolkit.tasks.common.text_task import TextTask, TruncationOptions


class _Options(RankOptions, TruncationOptions):
    pass


class _Head(ClassifierHead):
    loader = "AutoModelForSequenceClassification"
    architectures = ("ForSequenceClassification",)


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


class _CallForms(CallForms):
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
    head = _Head()
    call_forms: ClassVar[CallForms] = _CallForms()
    options: ClassVar[type[Options]] = _Options
    metrics = ("accuracy",)

    def predict_part(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        options, encoder = _Options.of(examples.options), self.processor.encoder
        limit = encoder.limit(options.max_length)
        with runner.stage("preprocessing"):
            rows, cut = encoder.rows(examples.inputs, examples.pairs, limit, options.truncation)
        runner.note_truncated(len(cut), limit)
        predictions: list[Prediction] = [{}] * len(rows)
        for indices, (output,), others in self.processor.run(runner, rows, len(examples)):
            classes = self.classify(output, options)
            for index, own, more in zip(indices, classes, others, strict=False):
                predictions[index] = own | more
        return predictions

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
