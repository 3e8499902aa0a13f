"""Translation, summarization and other work of encoder-decoder models, such as T5 and BART."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypedDict

from toolkit.data import Columns, Examples
from toolkit.data.labels import given_labels
from toolkit.data.tables import in_chunks
from toolkit.errors import InputError
from toolkit.processors.runner import BatchRunner
from toolkit.tasks.common.call_forms import Call, CallForms, Keywords
from toolkit.tasks.common.heads import EngineHead
from toolkit.tasks.common.task import Answer, LabelMap, SampleScores
from toolkit.tasks.generation import text_metrics
from toolkit.tasks.generation.generating import GeneratingOptions, GeneratingTask

_LANGUAGE = re.compile("[a-z]{2}")


class TranslationOptions(GeneratingOptions):
    src_lang: str = "en"
    tgt_lang: str = "de"


class _Counts(TypedDict):
    finish_reason: str
    prompt_tokens: int
    new_tokens: int


class Generated(_Counts):
    generated_text: str


class Translated(_Counts):
    translation_text: str


class Summarized(_Counts):
    summary_text: str


class _Head(EngineHead):
    loader, kind = "AutoModelForSeq2SeqLM", "encoder-decoder"
    # Multilingual models such as mBART are left out, as they need tokens that name the languages.
    architectures = tuple(f"{own}ForConditionalGeneration" for own in ("T5", "MT5", "UMT5", "Bart"))

    def is_trained_for(self, architecture: str, config: Mapping[str, Any]) -> bool:
        return architecture in self.architectures


class _CallForms(CallForms):
    default_model = "flan-t5-small"
    renamed: ClassVar = {"stop_strings": "stop"}
    # A text that is too long is always cut.
    own_options = ("truncation",)
    key: ClassVar[str] = "generated_text"

    def task_options(self, options: Keywords) -> Keywords:
        """transformers counts the decoder's start token in `max_length` and `min_length`."""
        asked = super().task_options(options)
        for bound, least in (("max", 1), ("min", 0)):
            if isinstance(asked.get(f"{bound}_length"), int):
                asked.setdefault(
                    f"{bound}_new_tokens", max(asked.pop(f"{bound}_length") - 1, least)
                )
        return asked

    def result(self, given: Any, prediction: dict[str, Any], options: Keywords) -> Any:
        return {self.key: prediction[self.key]}

    def results(self, results: list[Any], call: Call, keywords: Keywords) -> Any:
        return results


class _TranslationForms(_CallForms):
    default_model, key = "t5-small", "translation_text"


class _SummarizationForms(_CallForms):
    default_model, key = "t5-small", "summary_text"


class Text2Text(GeneratingTask):
    name, kind = "text2text-generation", "encoder-decoder"
    output: ClassVar[type] = Generated
    metrics = ("chrf", "rouge_l")
    head, call_forms = _Head(), _CallForms()
    packages = text_metrics.OVERLAP_PACKAGES
    batch_size = 32

    @classmethod
    def columns_for(cls, columns: Columns, options: Mapping[str, Any]) -> Columns:
        texts, labels = ("source", "src", "input", "prompt"), ("reference", "tgt", "output")
        return replace(columns, text_names=texts, label_names=labels)

    def prefix(self, options: Any) -> str:
        """Return the words that ask a model such as T5 for this task."""
        return ""

    def prompt_ids(self, runner: BatchRunner, given: Any, options: Any) -> list[int]:
        if not isinstance(given, str):
            return self.processor.checked_ids(given)[: self.context]
        if not given.strip():
            return []
        is_asked = given.startswith(tuple(self.generation.prefixes.values()))
        ids = self.processor.ids_of(given if is_asked else self.prefix(options) + given)
        runner.note_truncated(len(ids) > self.context, self.context)
        # The last token marks the end of the text.
        return ids if len(ids) <= self.context else [*ids[: self.context - 1], ids[-1]]

    def batches(self, prompts: Sequence[list[int]], size: int, limit: int) -> Iterator[list[int]]:
        rows = (row for row, ids in enumerate(prompts) if ids)
        # With the longest first, batches that run side by side end at about the same time.
        return in_chunks(sorted(rows, key=lambda row: -len(prompts[row])), size)

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return list(given_labels(examples))

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        return [own[self.text_key] for own in self.predict(runner, examples)]

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        pairs = list(zip(answers, expected, strict=True))
        return {"chrf": text_metrics.chrf(pairs), "rouge_l": text_metrics.rouge_l(pairs)}


class Summarization(Text2Text):
    name, text_key, output = "summarization", "summary_text", Summarized
    call_forms = _SummarizationForms()
    batch_size = 8

    @classmethod
    def columns_for(cls, columns: Columns, options: Mapping[str, Any]) -> Columns:
        texts, labels = ("article", "dialogue", "source"), ("summary", "highlights", "reference")
        return replace(columns, text_names=texts, label_names=labels)

    def prefix(self, options: Any) -> str:
        return self.generation.prefixes.get("summarization", "")


class Translation(Text2Text):
    name, text_key, output = "translation", "translation_text", Translated
    options = TranslationOptions
    call_forms = _TranslationForms()

    @classmethod
    def columns_for(cls, columns: Columns, options: Mapping[str, Any]) -> Columns:
        """Look for columns that are named after the languages, and refuse those of other ones."""
        asked = TranslationOptions.of(options)
        for name, column in (("src_lang", columns.text), ("tgt_lang", columns.label)):
            usual = getattr(asked, name)
            if name not in options and _LANGUAGE.fullmatch(column or "") and column != usual:
                raise InputError(
                    f"The column {column!r} looks like a language, and {name} is {usual!r}.",
                    f"Say which is meant, as with --task-option {name}={column}.",
                )
        texts = asked.src_lang, "source", "src"
        return replace(columns, text_names=texts, label_names=(asked.tgt_lang, "reference", "tgt"))

    def prefix(self, options: TranslationOptions) -> str:
        known = {k: v for k, v in self.generation.prefixes.items() if k.startswith("translation_")}
        wanted = f"translation_{options.src_lang}_to_{options.tgt_lang}"
        if known and wanted not in known:
            raise InputError(
                f"{self.info.name} does not translate {options.src_lang} to {options.tgt_lang}.",
                f"It has {', '.join(own.removeprefix('translation_') for own in known)}.",
            )
        return known.get(wanted, "")
