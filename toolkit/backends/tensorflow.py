"""TensorFlow, running a frozen graph.

Its placeholders are the inputs, and its last nodes the outputs.
"""

import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from toolkit.backends import Activity, Backend, Settings, Tensors
from toolkit.builds.catalog import ONNX_TOOLS, Build, Switch


class TensorflowSession:
    def __init__(self, model: Path, settings: Settings) -> None:
        import tensorflow as tf

        from toolkit.backends.formats import frozen_graphs

        definition = frozen_graphs.read_graph(model)
        self._inputs = frozen_graphs.placeholders_of(definition)
        self._outputs = frozen_graphs.ends_of(definition)
        config = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=settings.threads,
            inter_op_parallelism_threads=1,
            device_count={"GPU": 0},
        )
        graph = frozen_graphs.imported(definition)
        del definition
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        self._feeds = [f"{name}:0" for name in self._inputs]
        self._fetches = [f"{name}:0" for name in self._outputs]
        self._call = self._session.make_callable(self._fetches, self._feeds)

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        found = self._call(*[inputs[name] for name in self._inputs])
        return dict(zip(self._outputs, found, strict=True))

    def traced(self, inputs: Tensors) -> list[tuple[str, float]]:
        """Return the kind and the seconds of each operator that runs in one call."""
        import tensorflow as tf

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
        """Count the operators in one call whose kind starts with `prefix`."""
        return sum(kind.startswith(prefix) for kind, _ in self.traced(inputs))


def open_session(model: Path, settings: Settings) -> TensorflowSession:
    return TensorflowSession(model, settings)


def _operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    session, seconds = open_session(model, settings), defaultdict[str, float](float)
    session.traced(inputs)
    for _ in range(calls):
        for kind, own in session.traced(inputs):
            seconds[kind] += own / calls
    return {kind: own for kind, own in seconds.items() if own}


BACKEND = Backend(
    name="tensorflow",
    build=Build(
        name="tensorflow",
        packages=("tensorflow-cpu==2.21.0",),
        purpose=lambda _: (
            "Reads and runs TensorFlow and Keras models; timing turns oneDNN on or off."
        ),
        tools=("tf2onnx==1.17.0", *ONNX_TOOLS),
        env={
            "TF_ENABLE_ZENDNN_OPTS": "0",
            "KERAS_BACKEND": "tensorflow",
            "TF_CPP_MIN_LOG_LEVEL": "2",
        },
        x86_needs=("avx",),
        pythons=">=3.11,<3.14",
        on_arm=("tensorflow==2.21.0",),
        accepts=(("tensorflow-cpu>=2.21", "tf2onnx>=1.17"), ("tensorflow>=2.21", "tf2onnx>=1.17")),
        switch=Switch("TF_ENABLE_ONEDNN_OPTS", ("1", "0")),
    ),
    format="tensorflow",
    variants=("float",),
    open=open_session,
    import_runtime=lambda: import_module("tensorflow"),
    operator_seconds=_operator_seconds,
    activity=lambda session, inputs: Activity.of("oneDNN", session.count("_Mkl", inputs)),
    is_set_at_import=True,
)
