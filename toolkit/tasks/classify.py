"""Running a classifier over examples, and decoding its scores."""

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
    name = bundle.info.main_output.name
    return len(_as_rows(bundle.info, read_cases(bundle.path)[0].outputs[name])[0])


def classify(bundle: Bundle, session: Session, examples: Examples, top_k: int) -> Ranking:
    info = bundle.info
    singly = info.quantization is not None and info.quantization.rows_singly
    size = 1 if singly else info.main_input.fixed(0) or _BATCH
    ranking = Ranking([[]] * len(examples), [[]] * len(examples))
    with progress.step(f"Running {info.name} ({info.variant})", len(examples)) as advance:
        for rows, inputs in task_of(bundle).batches(examples, size):
            output = session.infer(fit_batch(info, inputs))[info.main_output.name]
            logits = _as_rows(info, output)[: len(rows)].astype(np.float64)
            if np.isnan(logits).any():
                raise InputError(
                    f"{info.name} ({info.variant}) answered NaN on or near "
                    f"{examples.inputs[rows[0]][:200]!r}.",
                    "Check the model's weights and its --preprocess.",
                )
            best = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
            scores = np.take_along_axis(_activate(info.activation, logits), best, axis=1)
            for row, classes, values in zip(rows, best.tolist(), scores.tolist(), strict=True):
                ranking.classes[row], ranking.scores[row] = classes, values
            advance(len(rows))
    return ranking


def fit_batch(info: BundleInfo, inputs: Tensors) -> Tensors:
    """Repeat or drop rows for a model that takes only one batch size."""
    size = info.main_input.fixed(0)
    if size is None:
        return inputs
    return {name: np.resize(value, (size, *value.shape[1:])) for name, value in inputs.items()}


def _as_rows(info: BundleInfo, output: NDArray[Any]) -> NDArray[Any]:
    if output.ndim < 2 or sum(size > 1 for size in output.shape[1:]) > 1:
        raise InputError(
            f"The output {info.main_output} of {info.name} is not one score for each class.",
            "Name the output that is with --output-name.",
        )
    return output.reshape(len(output), -1)


def _activate(activation: str, logits: NDArray[np.float64]) -> NDArray[np.float64]:
    if activation == "none":
        return logits
    if activation == "sigmoid":
        total = np.logaddexp(0, logits)
    else:
        total = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return np.asarray(np.exp(logits - total))
