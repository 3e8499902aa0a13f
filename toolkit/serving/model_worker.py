"""The code that runs in a serving worker, which holds one model and runs one batch at a time."""

import json
import logging
import socket
import struct
import time
import timeit
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from toolkit import progress
from toolkit.backends import BACKENDS, Tensors
from toolkit.backends.cascade import STAGE_OUTPUT
from toolkit.backends.checks.parity import Case, deviation, read_cases
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.errors import InputError, SystemFault, ToolkitError, unexpected
from toolkit.execution.shared_memory import SharedBuffer
from toolkit.inference.model import Model
from toolkit.inference.pipelines import Pipeline
from toolkit.processors.base import IN_MEMORY
from toolkit.processors.runner import BatchRunner, OnText
from toolkit.serving.audit import Auditor
from toolkit.tasks import TASKS, Task

# A location in shared memory, as it is sent over the socket.
LOCATION = struct.Struct("<QQ")
# In place of an offset, this announces an audit. The second number is 1 if the stages disagreed.
AUDITED = 2**64 - 1
# This announces a piece of an answer. The second number is the length of the JSON that follows.
TEXT_PIECE = 2**64 - 2
# With this the server stops an answer. The second number is its row in the running batch.
CANCEL = 2**64 - 3

# Batching may change an output by this fraction of its spread, which is float32's rounding error.
_BATCHING_TOLERANCE = 1e-5
_TESTED_ROWS = 8

# The first row of a request within its batch, and the row after its last.
_Span = tuple[int, int]


@dataclass(frozen=True)
class Capabilities:
    """What a worker found out about its model while loading it."""

    # Whether each row was shown to get the same answer in a batch as alone.
    can_batch: bool
    seconds_per_row: float
    # For an engine, how many rows it runs together.
    usual_batch: int | None = None


# These two are sent as plain tuples, because pickling a class would slow every request.
class Batch(NamedTuple):
    """Requests that run together. Their tensors travel beside this, unless it has instances."""

    request_rows: list[int]
    # The inputs and the options of the model's pipeline.
    instances: list[Any]
    options: dict[str, Any] | None
    # If a task is named, the instances go straight to it, and its own predictions come back.
    task: str | None = None


class BatchResult(NamedTuple):
    compute_ns: int
    # Each request's predictions or error, or None where its tensors travel beside this.
    results: list[list[Any] | ToolkitError | None]
    # For a cascade, how many rows each stage answered.
    stage_counts: list[int]


class _Streams:
    """Sends the pieces of one batch's answers to the server, and learns which are to stop."""

    def __init__(self, server: socket.socket) -> None:
        self._server, self._cancelled = server, set[int]()

    def send(self, row: int, text: str) -> bool:
        piece = json.dumps([row, text]).encode()
        self._server.sendall(LOCATION.pack(TEXT_PIECE, len(piece)) + piece)
        with suppress(BlockingIOError):
            while packed := self._server.recv(LOCATION.size, socket.MSG_DONTWAIT):
                self._cancelled.add(LOCATION.unpack(packed)[1])
        return row in self._cancelled


_model: Model
_auditor: Auditor | None = None


def load_model(bundle: Bundle, backend_name: str, threads: int) -> Capabilities:
    global _model
    _model = Model(bundle, BACKENDS[backend_name], threads, is_served=True)
    if bundle.info.generation:
        size = _task(str(bundle.info.task)).batch_size
        return Capabilities(_model.task_session.engine.has_batches, 0.0, size)
    cases = read_cases(bundle.path)
    cascade, session = bundle.info.cascade, _model.task_session
    slowest = session.infer_by_last_stage if cascade and not cascade.options else session.infer
    seconds = min(timeit.repeat(partial(slowest, cases[0].inputs), repeat=3, number=1))
    return Capabilities(_rows_are_independent(cases), seconds)


def _rows_are_independent(cases: Sequence[Case]) -> bool:
    """Test on the Bundle's reference inputs whether rows get the same outputs together as alone."""
    info = _model.bundle.info
    if not info.is_batch_first or any(not spec.shape or spec.fixed(0) for spec in info.inputs):
        return False
    if info.quantization and info.quantization.rows_singly:
        return False
    largest = max(cases, key=lambda case: len(case.inputs[info.main_input.name]))
    batch = _slice_rows(largest.inputs, 0, _TESTED_ROWS)
    count = len(batch[info.main_input.name])
    if count < 2:
        return False
    # Generated inputs may have identical rows, which would hide their effect on each other.
    for value in batch.values():
        if info.task is None and value.dtype.kind in "biu" and (value == value[:1]).all():
            value[1::2] = value[1::2] == 0
    try:
        outputs = _model.infer(batch)
        alone = [Case({}, _model.infer(_slice_rows(batch, row, row + 1))) for row in range(count)]
    except ToolkitError:
        return False
    if any(np.shape(value)[:1] != (count,) for value in outputs.values()):
        return False
    together = [Case({}, _slice_rows(outputs, row, row + 1)) for row in range(count)]
    return deviation(alone, together) <= _BATCHING_TOLERANCE


def _slice_rows(tensors: Tensors, start: int, end: int) -> Tensors:
    return {name: value[start:end] for name, value in tensors.items()}


def serve_batches(socket_fd: int, inputs_fd: int, outputs_fd: int, audit: float) -> None:
    """Run the batches that the server sends, until it closes the socket."""
    global _auditor
    server = socket.socket(fileno=socket_fd)
    if _model.bundle.info.cascade:
        _auditor = Auditor(
            _model, audit, lambda found: server.sendall(LOCATION.pack(AUDITED, found))
        )
    inputs, outputs = SharedBuffer.attach(inputs_fd), SharedBuffer.attach(outputs_fd)
    # Nobody reads this worker's progress any more, and a full pipe would block it.
    warnings.simplefilter("ignore")
    logging.getLogger("toolkit").disabled = True
    with progress.reporting_to(None):
        while packed := server.recv(LOCATION.size, socket.MSG_WAITALL):
            if (location := LOCATION.unpack(packed))[0] == CANCEL:
                # The batch that it was meant for has ended.
                continue
            fields, tensors = inputs.read(location, copy=False)
            batch = Batch(*fields)
            began = time.perf_counter_ns()
            spans = list(pairwise(accumulate(batch.request_rows, initial=0)))
            if tensors:
                results = _isolate_failures(partial(_infer, tensors[0], len(spans) == 1), spans)
            else:
                results = _isolate_failures(partial(_predict, batch, _Streams(server)), spans)
            reply = BatchResult(
                time.perf_counter_ns() - began,
                [None if isinstance(result, dict) else result for result in results],
                _auditor.take_counts() if _auditor else [],
            )
            groups = [[result] for result in results if isinstance(result, dict)]
            server.sendall(LOCATION.pack(*outputs.write(tuple(reply), groups)))


def _isolate_failures(run: Callable[[list[_Span]], list[Any]], spans: list[_Span]) -> list[Any]:
    """Return each request's result or error. If the batch fails, each request is retried alone."""
    try:
        return run(spans)
    except Exception as error:
        if len(spans) > 1:
            return [_isolate_failures(run, [span])[0] for span in spans]
        # The server might not be able to unpickle an error of a subclass.
        known = unexpected(error)
        kind = InputError if isinstance(known, InputError) else SystemFault
        return [kind(known.message, known.hint)]


def _infer(inputs: Tensors, is_one_request: bool, spans: list[_Span]) -> list[Any]:
    start, end = spans[0][0], spans[-1][1]
    # A request that is alone is not sliced, because its first axis need not be the batch.
    inputs = inputs if is_one_request else _slice_rows(inputs, start, end)
    outputs = _model.task_session.infer(inputs) if _auditor else _model.infer(inputs)
    if _auditor:
        _auditor.note_tensors(inputs, outputs)
        outputs.pop(STAGE_OUTPUT, None)
    if len(spans) == 1:
        return [outputs]
    if any(value.shape[:1] != (end - start,) for value in outputs.values()):
        raise ValueError("the outputs do not divide into rows")
    return [_slice_rows(outputs, first - start, last - start) for first, last in spans]


def _predict(batch: Batch, streams: _Streams, spans: list[_Span]) -> list[Any]:
    start, end = spans[0][0], spans[-1][1]
    instances, options = batch.instances[start:end], batch.options or {}
    if batch.task:
        on_text: OnText = lambda row, text: streams.send(start + row, text)  # noqa: E731
        predictions = _predict_by_task(_task(batch.task), instances, options, on_text)
    else:
        predictions = _pipeline().each(instances, options)
    return [predictions[first - start : last - start] for first, last in spans]


def _predict_by_task(
    task: Task, instances: list[Any], options: dict[str, Any], on_text: OnText
) -> list[Any]:
    """Predict for texts, lists of token ids, or tuples that are pairs, with counts of tokens."""
    columns = zip(*instances, strict=True) if isinstance(instances[0], tuple) else [instances]
    inputs, *pairs = map(tuple, columns)
    examples = Examples(IN_MEMORY, inputs, next(iter(pairs), None), options=options)
    runner = BatchRunner(task.info, _model.task_session, counts_tokens=True, on_text=on_text)
    return _model.predict(task, runner, examples)


# These are made once, since each reads the tokenizer.
@cache
def _pipeline() -> Pipeline:
    pipeline = Pipeline(_model, {})
    pipeline.on_predictions = _auditor.note_predictions if _auditor else None
    return pipeline


@cache
def _task(name: str) -> Task:
    return TASKS[name](_model.bundle)
