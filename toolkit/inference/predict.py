"""`toolkit run`: top classes for photos or sentences, and saving them."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.data import Examples
from toolkit.errors import InputError
from toolkit.files import check_parents, using_home, write_atomically
from toolkit.hardware import detect
from toolkit.inference.model import Model, prepared, threads_allowed
from toolkit.tasks.classify import classify
from toolkit.zoo.resolve import ModelName, ModelOptions, resolve
from toolkit.zoo.tuned import tuned_settings
from toolkit.zoo.variants import VariantOptions

_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv")


@dataclass(frozen=True)
class ClassScore:
    index: int
    label: str
    score: float


@dataclass(frozen=True)
class Prediction:
    input: str
    pair: str | None
    top: tuple[ClassScore, ...]

    def to_json(self) -> dict[str, Any]:
        pair = {} if self.pair is None else {"pair": self.pair}
        return {"input": self.input, **pair, **vars(self.top[0]), "top": list(map(vars, self.top))}


@using_home()
def run(
    model: ModelName,
    inputs: Sequence[str],
    top_k: int,
    *,
    variant: str | None,
    backend: str | None,
    **other_options: Any,
) -> list[Prediction]:
    options = VariantOptions.taken_from(other_options, [variant], detect())
    origin = resolve(model, ModelOptions(**other_options))
    examples = origin.task_type().from_arguments(inputs, options.columns)
    bundle, runtime = prepared(origin, variant, backend, options)
    threads = threads_allowed(options.machine)
    if tuned := tuned_settings(bundle.info, options.machine):
        threads = min(threads, tuned.threads_alone(options.machine))
    with Model(bundle, runtime, threads, tuned) as loaded:
        return predict(loaded, examples, top_k)


def predict(model: Model, examples: Examples, top_k: int) -> list[Prediction]:
    ranking = classify(model.bundle, model, examples, top_k)
    labels = model.bundle.labels()
    pairs = examples.pairs or (None,) * len(examples)
    return [
        Prediction(
            text,
            pair,
            tuple(
                ClassScore(index, labels[index] if labels else str(index), score)
                for index, score in zip(classes, scores, strict=True)
            ),
        )
        for text, pair, classes, scores in zip(
            examples.inputs, pairs, ranking.classes, ranking.scores, strict=True
        )
    ]


def check_output(path: Path, inputs: Sequence[str]) -> None:
    check_parents(path)
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise InputError(
            f"Predictions cannot be written to {path}.",
            f"Give --output a file that ends in {', '.join(_SUFFIXES)}.",
        )
    if path.exists() and any(Path(name).resolve() == path.resolve() for name in inputs):
        raise InputError(f"{path} is an input too.", "Give --output another name.")


def write_predictions(path: Path, predictions: Sequence[Prediction]) -> None:
    suffix = path.suffix.lower()
    documents = [prediction.to_json() for prediction in predictions]
    if suffix == ".json":
        text = json.dumps({"schema": 1, "predictions": documents}, indent=2) + "\n"
    elif suffix == ".jsonl":
        text = "".join(json.dumps(document) + "\n" for document in documents)
    else:
        text = _table(predictions, "," if suffix == ".csv" else "\t")
    write_atomically(path, text.encode(errors="backslashreplace"))


def _table(predictions: Sequence[Prediction], separator: str) -> str:
    """One row for each input; the runners-up are in label_2, score_2 and so on."""
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=separator)
    first = predictions[0]
    ranks = ["", *(f"_{rank}" for rank in range(2, len(first.top) + 1))]
    texts = ["input"] if first.pair is None else ["input", "pair"]
    writer.writerow([*texts, *(f"{name}{rank}" for rank in ranks for name in ("label", "score"))])
    for prediction in predictions:
        row: list[object] = [_inert(getattr(prediction, name)) for name in texts]
        for entry in prediction.top:
            row += [_inert(entry.label), f"{entry.score:.6g}"]
        writer.writerow(row)
    return stream.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
