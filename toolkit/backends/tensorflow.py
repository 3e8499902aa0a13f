"""TensorFlow, running a frozen graph. Its placeholders are the inputs, and its ends the outputs."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from toolkit.backends import Activity, Settings, Tensors
from toolkit.backends.formats.frozen_graphs import ends_of, imported, placeholders_of, read_graph


class TensorflowSession:
    def __init__(self, model: Path, settings: Settings) -> None:
        definition = read_graph(model)
        self._inputs, self._outputs = placeholders_of(definition), ends_of(definition)
        config = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=settings.threads,
            inter_op_parallelism_threads=1,
            device_count={"GPU": 0},
        )
        graph = imported(definition)
        del definition
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        self._feeds = [f"{name}:0" for name in self._inputs]
        self._fetches = [f"{name}:0" for name in self._outputs]
        self._call = self._session.make_callable(self._fetches, self._feeds)

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        found = self._call(*[inputs[name] for name in self._inputs])
        return dict(zip(self._outputs, found, strict=True))

    def traced(self, inputs: Tensors) -> list[tuple[str, float]]:
        """The kind and the seconds of each operator in one call, as TensorFlow rewrote them."""
        trace = tf.compat.v1.RunMetadata()
        self._session.run(
            self._fetches,
            {f"{name}:0": inputs[name] for name in self._inputs},
            tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.SOFTWARE_TRACE),
            trace,
        )
        return [
            (kind[1], node.op_end_rel_micros / 1e6)
            for device in trace.step_stats.dev_stats
            for node in device.node_stats
            if (kind := re.search(r" = (\w+)\(", node.timeline_label))
        ]

    def count(self, prefix: str, inputs: Tensors) -> int:
        return sum(kind.startswith(prefix) for kind, _ in self.traced(inputs))


def open_session(model: Path, settings: Settings) -> TensorflowSession:
    return TensorflowSession(model, settings)


def operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    session, seconds = open_session(model, settings), defaultdict[str, float](float)
    session.traced(inputs)
    for _ in range(calls):
        for kind, own in session.traced(inputs):
            seconds[kind] += own / calls
    return {kind: own for kind, own in seconds.items() if own}


def activity(session: TensorflowSession, inputs: Tensors) -> Activity:
    return Activity.of("oneDNN", session.count("_Mkl", inputs))
