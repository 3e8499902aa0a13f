"""Running a classifier over examples, and decoding its scores."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import Session, Tensors
from toolkit.backends.reference import read_cases
from toolkit.bundle import Bundle, BundleInfo
from toolkit.data import Examples
from toolkit.errors import InputError
from toolkit.tasks import task_of

_BATCH = 8


@dataclass(frozen=True)
class Ranking:
    """For each example, in order, its best classes and their scores."""

    classes: list[list[int]]
    scores: list[list[float]]


def class_count(bundle: Bundle) -> int:
    output = read_cases(bundle.path)[0].outputs[bundle.info.main_output.name]
    return len(_scores(bundle.info, output, bundle.labels())[0])


def classify(bundle: Bundle, session: Session, examples: Examples, top_k: int) -> Ranking:
    info, labels = bundle.info, bundle.labels()
    singly = info.quantization is not None and info.quantization.rows_singly
    tuned = info.tuning.batch if info.tuning and info.tuning.goal == "throughput" else None
    size = 1 if singly else info.fixed_batch or tuned or _BATCH
    ranking = Ranking([[]] * len(examples), [[]] * len(examples))
    with progress.step(f"Running {info.name} ({info.variant})", len(examples)) as advance:
        for rows, inputs in task_of(bundle).batches(examples, size):
            output = session.infer(fit_batch(info, inputs))[info.main_output.name]
            scores = _scores(info, output, labels)[: len(rows)]
            if np.isnan(scores).any():
                raise InputError(
                    f"{info.name} ({info.variant}) answered NaN on or near "
                    f"{examples.inputs[rows[0]][:200]!r}.",
                    "Check the model's weights and its --preprocess.",
                )
            best = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
            scores = np.take_along_axis(scores, best, axis=1)
            for row, classes, values in zip(rows, best.tolist(), scores.tolist(), strict=True):
                ranking.classes[row], ranking.scores[row] = classes, values
            advance(len(rows))
    return ranking


def fit_batch(info: BundleInfo, inputs: Tensors) -> Tensors:
    """Repeat or drop rows for a model that takes only one batch size."""
    size = info.fixed_batch
    if size is None:
        return inputs
    return {name: np.resize(value, (size, *value.shape[1:])) for name, value in inputs.items()}


def _scores(info: BundleInfo, output: NDArray[Any], labels: Sized | None) -> NDArray[np.float64]:
    """One row for each input, and one column for each class."""
    if output.ndim < 2:
        output = output.reshape((1, -1) if info.fixed_batch == 1 else (-1, 1))
    if output.dtype.kind != "f" or sum(size > 1 for size in output.shape[1:]) > 1:
        raise InputError(
            f"The output {info.main_output} of {info.name} is not one score for each class.",
            f"Name one that is with --output-name. It has {', '.join(map(str, info.outputs))}.",
        )
    values = output.reshape(len(output), -1).astype(np.float64)
    is_single = values.shape[1] == 1
    activation = info.activations.get(info.main_output.name, "sigmoid" if is_single else "softmax")
    with np.errstate(invalid="ignore"):
        if activation == "sigmoid":
            values = np.exp(values - np.logaddexp(0, values))
        elif activation == "softmax":
            values = np.exp(values - np.logaddexp.reduce(values, axis=1, keepdims=True))
    # Unless it has a label of its own, a lone score is the chance of the second of two classes.
    return np.hstack([1 - values, values]) if is_single and len(labels or ()) != 1 else values
