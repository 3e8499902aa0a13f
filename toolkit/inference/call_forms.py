"""The call forms and result shapes of transformers' pipelines, task by task."""

import os
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any, ClassVar

from toolkit import progress
from toolkit.data import Columns, Examples, Feed, feed_texts
from toolkit.data.rows import feed_rows
from toolkit.data.tables import in_chunks
from toolkit.data.unused_names import is_option, is_second_text, listed
from toolkit.errors import InputError, first_words
from toolkit.inference.reporting import warning_the_caller
from toolkit.tasks.base import Prediction

MAX_DOWNLOAD_BYTES = 64 * 2**20

# Of an iterator, whose first results should not wait for thousands of inputs.
_FIRST_CHUNK = 32
_MEMORY = Path("The input")

Given = dict[str, Any]


@dataclass(frozen=True)
class Call:
    source: Any
    # Whether the source is a list made of one input.
    is_single: bool


class Forms:
    """A method may take from `options` what the task itself is not to see."""

    default_model: ClassVar[str]
    # The names that the inputs may be given under.
    input_names: ClassVar[tuple[str, ...]] = ("inputs",)
    # Options that transformers once had under other names.
    renamed: ClassVar[dict[str, str]] = {}

    def call(self, arguments: tuple[Any, ...], options: Given) -> Call:
        arguments += tuple(options.pop(name) for name in self.input_names if name in options)
        if len(arguments) != 1:
            raise InputError(
                f"The pipeline takes one input or one list, and was given {len(arguments)}.",
                "Put several inputs in a list.",
            )
        (given,) = arguments
        return Call([given], True) if self._is_one(given, options) else Call(given, False)

    def _is_one(self, given: Any, options: Given) -> bool:
        if isinstance(given, Mapping):
            return all(
                isinstance(value, str) or not isinstance(value, Iterable)
                for value in given.values()
            )
        return isinstance(given, str)

    def task_options(self, options: Given) -> Given:
        given = {self.renamed.get(name, name): value for name, value in options.items()}
        return {name: value for name, value in given.items() if value is not None}

    def feed(self, source: Any, columns: Columns, options: Given) -> Feed:
        return feed_texts(
            source, columns, (), min(options.get("batch_size") or _FIRST_CHUNK, _FIRST_CHUNK)
        )

    def shaped(self, text: Any, found: Prediction, options: Given) -> Any:
        raise NotImplementedError

    def whole(self, results: list[Any], call: Call, named: Given) -> Any:
        """`named` has the options of this call alone."""
        return results[0] if call.is_single else results


def _classes(found: Prediction) -> list[dict[str, Any]]:
    return [{"label": entry["label"], "score": entry["score"]} for entry in found["top"]]


class TextClassification(Forms):
    default_model = "distilbert-sst2"

    def task_options(self, options: Given) -> Given:
        given = super().task_options(options)
        wants_all = given.pop("return_all_scores", False)
        return {**given, "top_k": options.get("top_k", None if wants_all else 1)}

    def shaped(self, text: Any, found: Prediction, options: Given) -> Any:
        if "top_k" in options:
            return _classes(found)
        if options.get("return_all_scores"):
            return _classes({"top": sorted(found["top"], key=lambda entry: entry["index"])})
        return {"label": found["label"], "score": found["score"]}

    def whole(self, results: list[Any], call: Call, named: Given) -> Any:
        stays_a_list = call.is_single and isinstance(call.source[0], str) and "top_k" not in named
        return results if stays_a_list else super().whole(results, call, named)


class QuestionAnswering(Forms):
    default_model = "distilbert-squad"
    input_names = ("inputs", "X", "data")
    renamed: ClassVar[dict[str, str]] = {"topk": "top_k"}

    def call(self, arguments: tuple[Any, ...], options: Given) -> Call:
        arguments += tuple(options.pop(name) for name in ("question", "context") if name in options)
        if len(arguments) > 1 and all(isinstance(own, Mapping) for own in arguments):
            return Call(arguments, False)
        if len(arguments) == 1 and isinstance(arguments[0], Mapping) and "context" in arguments[0]:
            others = [str(key) for key in arguments[0] if key not in ("question", "context")]
            if meant := [key for key in others if is_second_text(key) or is_option(key)]:
                with warning_the_caller():
                    progress.warn(f"The input has {listed(meant)}, which is not used.")
            arguments = arguments[0].get("question"), arguments[0]["context"]
        if len(arguments) != 2:
            return super().call(arguments, options)
        is_one = [isinstance(own, str) or not isinstance(own, Iterable) for own in arguments]
        columns = [[own] if one else list(own) for own, one in zip(arguments, is_one, strict=True)]
        count = len(columns[is_one[0]])
        questions, contexts = (
            own * count if one else own for own, one in zip(columns, is_one, strict=True)
        )
        if len(questions) != len(contexts):
            raise InputError(
                f"There are {len(questions):,} questions and {len(contexts):,} contexts.",
                "Give one context, or one for each question.",
            )
        return Call({"question": questions, "context": contexts}, all(is_one))

    def shaped(self, text: Any, found: Prediction, options: Given) -> Any:
        return found["top"] if found["top"][1:] else found["top"][0]

    def whole(self, results: list[Any], call: Call, named: Given) -> Any:
        is_listed = isinstance(call.source, list | tuple | dict)
        return results[0] if len(results) == 1 and is_listed else results


class TokenClassification(Forms):
    default_model = "bert-ner"

    def _is_one(self, given: Any, options: Given) -> bool:
        return isinstance(given, str)

    def task_options(self, options: Given) -> Given:
        given = super().task_options(options)
        is_grouped, by_word = (
            given.pop("grouped_entities", None),
            given.pop("ignore_subwords", None),
        )
        if is_grouped:
            given.setdefault("aggregation_strategy", "first" if by_word else "simple")
        return given

    def feed(self, source: Any, columns: Columns, options: Given) -> Feed:
        if not options.get("is_split_into_words"):
            return super().feed(source, columns, options)
        rows = list(source)
        rows = [rows] if rows and all(isinstance(word, str) for word in rows) else rows
        if not all(isinstance(row, list) and all(isinstance(w, str) for w in row) for row in rows):
            raise InputError(
                "With is_split_into_words, an input is a list of words.", "Split each."
            )
        return Feed.of(Examples(_MEMORY, tuple(rows)))

    def shaped(self, text: Any, found: Prediction, options: Given) -> Any:
        return found["entities"]


class FeatureExtraction(Forms):
    default_model = "minilm"

    def task_options(self, options: Given) -> Given:
        given = super().task_options(options)
        given.pop("return_tensors", None)
        return {**given.pop("tokenize_kwargs", {}), **given}

    def shaped(self, text: Any, found: Prediction, options: Given) -> Any:
        if "pair_states" in found or "pair_embedding" in found:
            raise InputError("Features are of single texts, not pairs.", "Give one column alone.")
        values = found["embedding"] if "embedding" in found else found["states"][None]
        return values if options.get("return_tensors") else values.tolist()


class ZeroShot(Forms):
    default_model = "bart-mnli"
    input_names = ("sequences", "inputs")
    renamed: ClassVar[dict[str, str]] = {"multi_class": "multi_label"}

    def call(self, arguments: tuple[Any, ...], options: Given) -> Call:
        if len(arguments) == 2:
            options["candidate_labels"] = arguments[1]
        return super().call(arguments[:1] if len(arguments) == 2 else arguments, options)

    def shaped(self, text: Any, found: Prediction, options: Given) -> Any:
        labels, scores = ([entry[key] for entry in found["top"]] for key in ("label", "score"))
        return {"sequence": text, "labels": labels, "scores": scores}


class ImageClassification(Forms):
    default_model = "resnet50"
    input_names = ("inputs", "images")

    def _is_one(self, given: Any, options: Given) -> bool:
        if hasattr(given, "ndim") and not hasattr(given, "iloc"):
            return given.ndim in (2, 3) and given.dtype != object
        return isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable)

    def task_options(self, options: Given) -> Given:
        given = super().task_options(options)
        given.pop("timeout", None)
        return given

    def feed(self, source: Any, columns: Columns, options: Given) -> Feed:
        def chunks() -> Iterator[Examples]:
            for photos in in_chunks(source, options.get("batch_size") or _FIRST_CHUNK):
                yield Examples(_MEMORY, tuple(_fetched(p, options.get("timeout")) for p in photos))

        return Feed(chunks(), len(source) if hasattr(source, "__len__") else None)

    def shaped(self, text: Any, found: Prediction, options: Given) -> Any:
        return _classes(found)


class ReIdentification(ImageClassification):
    default_model = "personreid-resnet50"

    def shaped(self, text: Any, found: Prediction, options: Given) -> Any:
        return found["embedding"].tolist()


class TabularRegression(Forms):
    default_model = "linear-regression"
    input_names = ("inputs", "X")

    def _is_one(self, given: Any, options: Given) -> bool:
        return isinstance(given, Mapping) and super()._is_one(given, options)

    def feed(self, source: Any, columns: Columns, options: Given) -> Feed:
        return feed_rows(source)

    def shaped(self, text: Any, found: Prediction, options: Given) -> Any:
        return found["value"] if "value" in found else found["values"].tolist()


class TabularClassification(TabularRegression):
    default_model = "random-forest"

    def shaped(self, text: Any, found: Prediction, options: Given) -> Any:
        if "top_k" in options and "top" in found:
            return _classes(found)
        return {key: found[key] for key in ("label", "score") if key in found}


def _fetched(photo: Any, timeout: float | None) -> Any:
    """The bytes behind a URL. Any other photo stays as it is."""
    if not isinstance(photo, str) or not photo.startswith(("http://", "https://", "data:")):
        return photo
    try:
        with urllib.request.urlopen(photo, timeout=timeout or 60) as response:
            content = response.read(MAX_DOWNLOAD_BYTES + 1)
        if len(content) > MAX_DOWNLOAD_BYTES:
            raise ValueError(f"it is over the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB")
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(
            f"{photo[:100]} could not be fetched: {first_words(error)}.", "Check the address."
        ) from error
    return content


FORMS: dict[str, Forms] = {
    "text-classification": TextClassification(),
    "question-answering": QuestionAnswering(),
    "token-classification": TokenClassification(),
    "feature-extraction": FeatureExtraction(),
    "zero-shot-classification": ZeroShot(),
    "image-classification": ImageClassification(),
    "re-identification": ReIdentification(),
    "tabular-classification": TabularClassification(),
    "tabular-regression": TabularRegression(),
}
