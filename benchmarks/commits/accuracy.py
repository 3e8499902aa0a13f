"""The kinds of benchmark that compare what models answer. None is timed, so all are cached."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from commits.checkouts import Checkout, Model
from commits.figures import Figure, Quantity, paired_figure
from common.published_models import PublishedModel, snr

import toolkit
from toolkit.files import staged, write_atomically
from toolkit.results.statistics import NO_CHANGE, Estimate

# Identical graphs leave only the processors to check, which takes few samples.
_FEW_SAMPLES, _MANY_SAMPLES = 40, 500


def graph_digest(file: Path) -> str:
    """Return a digest of what an ONNX graph computes. Inner names and node order do not count."""
    graph = onnx.load(file).graph

    def digest(*parts: object) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def tensor_digest(tensor: onnx.TensorProto) -> str:
        array = onnx.numpy_helper.to_array(tensor)
        content = (
            array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).digest()
        )
        return digest(array.dtype, array.shape, content)

    values = {"": "", **{value.name: value.name for value in graph.input}}
    values |= {tensor.name: tensor_digest(tensor) for tensor in graph.initializer}
    for node in graph.node:
        attributes = {
            a.name: tensor_digest(a.t) if a.HasField("t") else onnx.helper.get_attribute_value(a)
            for a in sorted(node.attribute, key=lambda attribute: attribute.name)
        }
        if node.op_type == "Constant" and "value" in attributes:
            values[node.output[0]] = attributes["value"]
            continue
        call = digest(node.domain, node.op_type, attributes, [values[n] for n in node.input])
        values |= {name: digest(call, index) for index, name in enumerate(node.output) if name}
    return digest([(output.name, values[output.name]) for output in graph.output])


@dataclass(frozen=True)
class Untimed(ABC):
    name: str
    model: Model

    @abstractmethod
    def measure(self, base: Checkout, new: Checkout, scale: float) -> list[Figure]: ...

    def prepare(self, base: Checkout, new: Checkout) -> None:
        self.measure(base, new, 1)

    def _has_same_graph(self, base: Checkout, new: Checkout) -> bool:
        digests = set()
        for checkout in (base, new):
            model_file = checkout.prepare(self.model).model_file
            if not (file := checkout.result_file("graph", model_file)).exists():
                write_atomically(file, graph_digest(model_file))
            digests.add(file.read_text())
        return len(digests) == 1

    def _graph_note(self, base: Checkout, new: Checkout) -> str:
        return "same graph" if self._has_same_graph(base, new) else "graphs differ"


@dataclass(frozen=True)
class Accuracy(Untimed):
    """A model's main metric, as each commit's `toolkit eval` scores its own Bundle."""

    # The options of `toolkit eval`, beginning with `--data`.
    options: Sequence[object]

    def measure(self, base: Checkout, new: Checkout, scale: float) -> list[Figure]:
        limits = [_FEW_SAMPLES, _MANY_SAMPLES]
        # More samples are needed only if the first few show a difference.
        for limit in limits if self._has_same_graph(base, new) else limits[1:]:
            files = [self._evaluate(checkout, limit) for checkout in (base, new)]
            before, after = (json.loads(file.read_text())["rows"][0] for file in files)
            is_same = all(before[key] == after[key] for key in ("predicted", "value"))
            if is_same:
                break
        ratio = NO_CHANGE
        if not is_same:
            drop = toolkit.compare(*files).rows[0].drop
            ratio = Estimate(*(1 - d / before["value"] for d in (drop.value, drop.high, drop.low)))
        pairs = zip(before["predicted"], after["predicted"], strict=True)
        changed = sum(first != second for first, second in pairs)
        note = f"{self._graph_note(base, new)}; {changed} of {after['samples']} answers differ"
        quantity = Quantity(after["metric"], "points", higher_is_better=True)
        return [Figure(self.name, quantity, before["value"], after["value"], ratio, None, note)]

    def _evaluate(self, checkout: Checkout, limit: int) -> Path:
        arguments = ["eval", self.model, *self.options, "--limit", limit, "--json"]
        file = checkout.result_file(arguments).with_suffix(".json")
        if not file.exists():
            write_atomically(file, checkout.run(checkout.python("-m", "toolkit", *arguments)))
        return file


@dataclass(frozen=True)
class Closeness(Untimed):
    """The signal-to-noise ratio of each part of an int8 model's outputs, against float."""

    float_model: Model
    published: PublishedModel
    inputs: Path

    def measure(self, base: Checkout, new: Checkout, scale: float) -> list[Figure]:
        def parts(checkout: Checkout, model: Model) -> dict[str, np.ndarray]:
            return self.published.parts(_outputs(checkout, model, self.inputs, rows=1))

        references, note = parts(base, self.float_model), self._graph_note(base, new)
        found = {"base": parts(base, self.model), "new": parts(new, self.model)}
        return [
            paired_figure(
                self.name,
                Quantity(f"SNR of {part}", "dB", higher_is_better=True),
                {side: list(map(snr, reference, found[side][part])) for side in found},
                f"{note}; {len(reference)} images",
            )
            for part, reference in references.items()
        ]


@dataclass(frozen=True)
class Agreement(Untimed):
    """The share of rows for which a converted estimator's outputs are those of the base."""

    inputs: Path

    def measure(self, base: Checkout, new: Checkout, scale: float) -> list[Figure]:
        before, after = (_outputs(c, self.model, self.inputs, rows=1000) for c in (base, new))
        matches = [
            np.isclose(first, second, rtol=1e-6).reshape(len(first), -1).all(axis=1)
            for first, second in zip(before, after, strict=True)
        ]
        share, rows = float(np.all(matches, axis=0).mean()), len(before[0])
        quantity = Quantity("rows with equal outputs", "%", higher_is_better=True)
        ratio, note = Estimate(share, share, share), f"{self._graph_note(base, new)}; {rows} rows"
        return [Figure(self.name, quantity, 100, 100 * share, ratio, None, note)]


def _outputs(checkout: Checkout, model: Model, inputs: Path, rows: int) -> list[np.ndarray]:
    file = checkout.result_file("outputs", model, inputs).with_suffix(".npz")
    if not file.exists():
        with staged(file) as temporary:
            arguments = {"model": model, "inputs": inputs, "output": temporary, "rows": rows}
            checkout.run(checkout.job("save_outputs", arguments))
    with np.load(file) as saved:
        return list(saved.values())
