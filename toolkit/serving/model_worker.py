"""A serving worker: it holds one model, and answers one batch at a time."""

import logging
import socket
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from toolkit import progress
from toolkit.backends import BACKENDS, Tensors
from toolkit.backends.checks.parity import Case, deviation, read_cases
from toolkit.bundle import Bundle
from toolkit.errors import ToolkitError, unexpected
from toolkit.execution.shared_memory import PLACE, Shelf
from toolkit.inference.model import Model
from toolkit.inference.pipelines import Pipeline

# What batching may move an output by, as a share of its spread: float32's last bits.
_ROUNDING = 1e-5
_TRIED_ROWS = 8


@dataclass(frozen=True)
class Readiness:
    # Whether each row was shown to get the same answer with others as alone.
    can_batch: bool
    row_seconds: float


_model: Model


def open_model(bundle: Bundle, backend_name: str, threads: int) -> Readiness:
    global _model
    _model = Model(bundle, BACKENDS[backend_name], threads, is_served=True)
    cases = read_cases(bundle.path)
    times = []
    for _ in range(3):
        began = time.perf_counter()
        _model.infer(cases[0].inputs)
        times.append(time.perf_counter() - began)
    return Readiness(_rows_stand_alone(cases), min(times))


def _rows_stand_alone(cases: Sequence[Case]) -> bool:
    info = _model.bundle.info
    if not info.is_batch_first or any(not spec.shape or spec.fixed(0) for spec in info.inputs):
        return False
    if info.quantization and info.quantization.rows_singly:
        return False
    widest = max((case.inputs for case in cases), key=lambda own: len(own[info.main_input.name]))
    batch = {name: value[:_TRIED_ROWS] for name, value in widest.items()}
    count = len(batch[info.main_input.name])
    # Rows that are all alike would hide their effect on each other.
    for value in batch.values():
        if info.task is None and value.dtype.kind in "biu" and (value == value[:1]).all():
            value[1::2] = value[1::2] == 0
    if count < 2:
        return False
    try:
        together = _model.infer(batch)
        alone = [Case({}, _model.infer(_rows(batch, at, at + 1))) for at in range(count)]
    except ToolkitError:
        return False
    if any(np.shape(value)[:1] != (count,) for value in together.values()):
        return False
    return (
        deviation(alone, [Case({}, _rows(together, at, at + 1)) for at in range(count)])
        <= _ROUNDING
    )


def _rows(tensors: Tensors, start: int, end: int) -> Tensors:
    return {name: value[start:end] for name, value in tensors.items()}


def answer_forever(link: int, requests: int, replies: int) -> None:
    """These are the descriptors of the socket and of the two shelves."""
    front, incoming, outgoing = socket.socket(fileno=link), Shelf(requests), Shelf(replies)
    # Nobody reads this worker's progress any more, and a pipe that fills up would stop it.
    warnings.simplefilter("ignore")
    logging.getLogger("toolkit").disabled = True
    with progress.reporting_to(None):
        while place := front.recv(PLACE.size, socket.MSG_WAITALL):
            (sizes, instances, options), tensors = incoming.get(place)
            began = time.perf_counter_ns()
            if tensors:
                results = _for_each(sizes, partial(_infer, tensors[0], len(sizes) == 1))
            else:
                results = _for_each(sizes, partial(_predict, instances, options))
            spent = time.perf_counter_ns() - began
            groups = [[own] for own in results if isinstance(own, dict)]
            message = spent, [None if isinstance(own, dict) else own for own in results]
            front.sendall(outgoing.put(message, groups))


def _for_each(sizes: Sequence[int], run: Callable[[list[tuple[int, int]]], list[Any]]) -> list[Any]:
    """Each request's result, or its error as a tuple. One that fails a batch fails alone."""
    spans = list(pairwise(accumulate(sizes, initial=0)))

    def tried(own: list[tuple[int, int]]) -> list[Any]:
        try:
            return run(own)
        except Exception as error:
            if own[1:]:
                return [result for span in own for result in tried([span])]
            known = unexpected(error)
            return [(known.exit_code, known.message, known.hint)]

    return tried(spans)


def _infer(inputs: Tensors, is_lone: bool, spans: list[tuple[int, int]]) -> list[Any]:
    start, end = spans[0][0], spans[-1][1]
    found = _model.infer(inputs if is_lone else _rows(inputs, start, end))
    found = {k: v.astype(str) if v.dtype == object else np.asarray(v) for k, v in found.items()}
    if len(spans) == 1:
        return [found]
    if any(value.shape[:1] != (end - start,) for value in found.values()):
        raise ValueError("the outputs do not divide into rows")
    return [_rows(found, first - start, last - start) for first, last in spans]


def _predict(
    instances: list[Any], options: dict[str, Any], spans: list[tuple[int, int]]
) -> list[Any]:
    start, end = spans[0][0], spans[-1][1]
    found = Pipeline(_model, {}).each(instances[start:end], options)
    return [found[first - start : last - start] for first, last in spans]
