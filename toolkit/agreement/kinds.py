"""Inferring the kind of each output, which decides the metric that compares it with float's.

- `classes`: logits or probabilities that compete, where the highest is the prediction.
- `scores`: independent confidences, of which few are high, such as a detector's.
- `embedding`: vectors that are compared by their direction.
- `values`: any other numbers, such as boxes, pixels or a regression's results.

The evidence is the output's name and shape, the operators that make it, and the float model's
values on some samples. The thresholds here are rules of thumb, and --output-kind overrules them.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.agreement.summaries import as_matrix, sigmoid
from toolkit.bundle import OutputKind, TensorSpec
from toolkit.bundle.output_kinds import Kind

_NAMES: dict[Kind, str] = {
    "embedding": r"embed|descriptor|pooled|pooler|hidden_states?$|(^|_)emb($|_)",
    "values": r"box|coord|landmark|keypoint|kps|regress|offset|depth|flow|state|cache|audio|wave",
    "classes": r"logit|class|label|mask|(^|_)(seg|cls)",
}
# A logit under this is a score under 5%.
_LOW_LOGIT = -3.0
_MAX_PARTS = 8
_MAX_POSITIONS = 1 << 16


@dataclass(frozen=True)
class Observed:
    """The float model's values of one output: an array for each sample, with its batch axis."""

    spec: TensorSpec
    samples: Sequence[NDArray[Any]]
    batch_axis: int | None = 0
    # The lengths of the input sequences. An output axis with such a length is a sequence axis.
    lengths: Collection[int] = ()
    # Whether the inputs were synthetic. A model may then predict one class everywhere.
    is_made_up: bool = False

    @property
    def axes(self) -> list[int]:
        return [axis for axis in range(self.samples[0].ndim) if axis != self.batch_axis]

    def has_constant_size(self, axis: int) -> bool:
        return len({sample.shape[axis] for sample in self.samples}) == 1

    def matrix(self, kind: OutputKind) -> NDArray[np.float32]:
        """Join the samples, with a row for each channel and a column for each position."""
        matrices = [as_matrix(sample, kind) for sample in self.samples]
        joined = np.concatenate(matrices, axis=1).astype(np.float32)
        return np.nan_to_num(joined, nan=0, posinf=1e15, neginf=-1e15)


def infer_kinds(seen: Observed, known: Sequence[OutputKind] = ()) -> list[OutputKind]:
    """Return one kind for the output, or one for each slice of channels if it mixes several.

    `known` has the kind that the user gave, or what the analysis of the graph found.
    """
    if given := next((kind for kind in known if kind.is_given), None):
        return [completed_kind(seen, given)]
    first = known[0] if known else OutputKind(output=seen.spec.name, kind="values")
    # `is_selected` says that the model sorts and filters the rows, as non-maximum suppression does.
    whole = OutputKind(output=first.output, kind="values", is_selected=first.is_selected)
    if len({sample.ndim for sample in seen.samples}) > 1:
        return [whole]
    if seen.samples[0].dtype.kind != "f":
        return [whole.model_copy(update={"kind": _kind_of_integers(seen)})]
    if first.joined_channels and first.axis is not None:
        parts = _graph_parts(whole, known)
    else:
        axis = _softmax_axis(seen, whole)
        axis = _channel_axis(seen) if axis is None else axis
        parts = [whole.model_copy(update={"axis": axis, "activation": first.activation})]
    return [kind for part in parts for kind in _kinds_of_part(seen, part)]


def _graph_parts(whole: OutputKind, known: Sequence[OutputKind]) -> list[OutputKind]:
    """Return a slice for each input of the final Concat. Adjacent sigmoid slices become one."""
    parts: list[OutputKind] = []
    for own in {kind.joined_channels: kind for kind in known}.values():
        channels, last = own.joined_channels, parts[-1] if parts else whole
        if channels and last.channels and own.activation == last.activation == "sigmoid":
            channels = last.channels[0], channels[1]
            parts.pop()
        changes = {"axis": own.axis, "channels": channels, "activation": own.activation}
        parts.append(whole.model_copy(update=changes | {"joined_channels": channels}))
    return parts


def completed_kind(seen: Observed, kind: OutputKind) -> OutputKind:
    """Fill in the channel axis and `is_logit` of a kind that the user or the task named."""
    sample = seen.samples[0]
    if kind.kind == "ignore" or sample.dtype.kind in "OSU":
        return kind
    axis = kind.axis
    if axis is not None and sample.ndim:
        axis %= sample.ndim
    elif kind.kind == "classes" and sample.dtype.kind != "f":
        return kind
    elif kind.kind == "embedding":
        axis = next((own for own in reversed(seen.axes) if sample.shape[own] > 1), None)
    else:
        axis = _softmax_axis(seen, kind)
        axis = _channel_axis(seen) if axis is None else axis
    is_logit = any(own.size and own.min() < -1e-3 for own in seen.samples)
    if kind.kind == "classes":
        is_logit = is_logit or any((own > 1).any() and (own % 1).any() for own in seen.samples)
    return kind.model_copy(update={"axis": axis, "is_logit": bool(is_logit)})


def _channel_axis(seen: Observed) -> int | None:
    """Guess the axis that holds channels, by the shapes that models usually have."""
    shape, axes = seen.samples[0].shape, seen.axes
    sizes = [max(shape[axis], 1) for axis in axes]
    if len(axes) == 2:
        is_sequence = [
            shape[a] in seen.lengths or (bool(seen.spec.shape) and seen.spec.fixed(a) is None)
            for a in axes
        ]
        # Prefer an axis that is no sequence, then the shorter axis, then the later one.
        rank = dict(zip(axes, zip(is_sequence, sizes, strict=True), strict=True))
        ordered = sorted(axes, key=lambda axis: (*rank[axis], -axis))
    elif len(axes) >= 3:
        # An image's height and width are alike, so the channels are at the other end.
        before, after = (abs(math.log(a / b)) for a, b in (sizes[-3:-1], sizes[-2:]))
        ordered = [axes[-1], axes[0]] if before < after and sizes[-2] > 1 else [axes[0], axes[-1]]
    else:
        ordered = axes
    return next((axis for axis in ordered if seen.has_constant_size(axis)), None)


def _softmax_axis(seen: Observed, kind: OutputKind) -> int | None:
    """Find the axis along which the values are probabilities, or their logarithms."""
    sample = next((own for own in seen.samples if own.size), None)
    for axis in reversed(seen.axes if sample is not None else []):
        assert sample is not None
        along = kind.model_copy(update={"axis": axis})
        if seen.has_constant_size(axis) and _is_distribution(as_matrix(sample, along)):
            return axis
    return None


def _is_distribution(matrix: NDArray[Any]) -> bool:
    some = matrix[:, :_MAX_POSITIONS].astype(np.float32)
    if len(some) < 2 or not some.size:
        return False
    shares = np.exp(some) if some.max() <= 0 else some
    return bool(shares.min() >= 0 and np.allclose(shares.sum(axis=0), 1, atol=0.01))


def _subsampled(matrix: NDArray[Any]) -> NDArray[Any]:
    return matrix[:, :: math.ceil(matrix.shape[1] / _MAX_POSITIONS)]


def _kind_of_integers(seen: Observed) -> Kind:
    sample = seen.samples[0]
    if sample.dtype.kind not in "iu":
        return "classes"
    is_signal = sample.dtype in (np.uint8, np.int16) and len(np.unique(sample)) > 100
    return "values" if is_signal or _named_kind(seen.spec.name) == "values" else "classes"


def _named_kind(name: str) -> Kind | None:
    return next((kind for kind, words in _NAMES.items() if re.search(words, name.lower())), None)


def _kinds_of_part(seen: Observed, part: OutputKind) -> Iterator[OutputKind]:
    """Yield the kinds in one slice of channels. The surest signs are tested first."""

    def read_as(kind: Kind, **more: Any) -> OutputKind:
        return part.model_copy(update={"kind": kind, **more})

    matrix = seen.matrix(part)
    is_vector = matrix.shape[1] == len(seen.samples)
    named = None if part.channels else _named_kind(part.output)
    if not matrix.size:
        yield read_as("scores" if part.activation else "values")
    elif _is_distribution(matrix):
        background = None if is_vector or len(seen.axes) > 2 else _background_class(matrix)
        if background is None:
            yield read_as("classes")
        else:
            start, stop = part.channels or (0, len(matrix))
            others = (start + 1, stop) if background == 0 else (start, stop - 1)
            yield read_as("scores", channels=others)
    elif len(matrix) >= 8 and np.allclose(np.linalg.norm(matrix, axis=0), 1, atol=0.01):
        yield read_as("embedding")
    elif named == "embedding" and len(matrix) > 1:
        yield completed_kind(seen, read_as("embedding", axis=None))
    elif part.activation == "sigmoid":
        yield from _sigmoid_kinds(part, matrix, is_vector)
    elif is_vector and len(matrix) > 1 and not part.channels:
        yield _vector_kind(seen, part, matrix, named)
    elif named == "classes" and len(matrix) > 1 and np.median(matrix.max(axis=0)) > _LOW_LOGIT:
        yield read_as("classes")
    elif named is None and not part.channels and (mask := _as_mask(seen, part, matrix)):
        yield mask
    else:
        parts = list(_split_by_channel(part, matrix, named))
        yield from [read_as("values")] if seen.is_made_up and parts[1:] else parts


def _background_class(probabilities: NDArray[Any]) -> int | None:
    """Return the first or the last class, if nearly every anchor of a detector has it."""
    best = probabilities.argmax(axis=0)
    ends = (0, len(probabilities) - 1)
    are_logarithms = probabilities.max() <= 0
    return next((end for end in ends if not are_logarithms and (best == end).mean() > 0.98), None)


def _sigmoid_kinds(part: OutputKind, matrix: NDArray[Any], is_vector: bool) -> Iterator[OutputKind]:
    start, stop = part.channels or (0, len(matrix))
    follows_boxes = start >= 4 and len(matrix) > 2 and not is_vector
    if ((matrix > 0.1) & (matrix < 0.9)).mean() > 0.5 or (is_vector and len(matrix) == 1):
        # Pixels and box offsets pass through a sigmoid too, and then most are in mid-range.
        yield from _split_by_channel(part, matrix, None)
    elif follows_boxes and np.median(matrix[0]) < 0.02 and np.median(matrix[1:].max(0)) > 0.1:
        # An objectness score, and then classes, of which one is high even where there is nothing.
        yield part.model_copy(update={"kind": "scores", "channels": (start, start + 1)})
        yield part.model_copy(update={"kind": "classes", "channels": (start + 1, stop)})
    else:
        yield part.model_copy(update={"kind": "scores"})


def _vector_kind(
    seen: Observed, part: OutputKind, matrix: NDArray[Any], named: Kind | None
) -> OutputKind:
    """Decide whether an output with one vector per sample is logits, an embedding or values."""
    width, samples = matrix.shape
    spreads = matrix.std(axis=1)
    has_mixed_scales = samples >= 8 and width < 64 and spreads.max() > 10 * spreads.min()
    never_changes = samples >= 8 and len(np.unique(matrix.argmax(axis=0))) == 1
    possible: tuple[Kind, ...]
    if named:
        possible = (named,)
    elif width >= 64 and width % 32 == 0 and width <= 4096:
        # An output that is as long as the input is a signal, such as denoised audio.
        possible = ("values",) if width in seen.lengths else ("embedding", "values")
    elif has_mixed_scales or never_changes:
        possible = ("values",)
    else:
        possible = ("classes", "values")
    return part.model_copy(update={"kind": possible[0], "alternatives": possible[1:]})


def _as_mask(seen: Observed, part: OutputKind, matrix: NDArray[Any]) -> OutputKind | None:
    """Recognise a segmentation mask, or return None.

    A mask's logits compete, and the winner is the same over whole regions. An image's colours
    rise and fall together instead.
    """
    sample = seen.samples[0]
    if len(seen.axes) < 3 or part.axis is None or not 2 <= len(matrix) <= 256:
        return None
    best = sample.argmax(axis=part.axis).ravel()
    some = _subsampled(matrix).astype(np.float64)
    spreads = some.std(axis=1)
    if best.size < 256 or not spreads.all() or (best[1:] == best[:-1]).mean() < 0.8:
        return None
    if spreads.max() > 10 * spreads.min() or np.median(some.max(axis=0)) < _LOW_LOGIT:
        return None
    correlation = np.atleast_2d(np.corrcoef(some))[np.triu_indices(len(some), 1)].mean()
    is_image = len(some) <= 4 and correlation > 0.3
    if is_image or (len(np.unique(some.argmax(axis=0))) == 1 and not seen.is_made_up):
        return None
    alternatives = () if correlation < -0.5 else ("values",)
    return part.model_copy(update={"kind": "classes", "alternatives": alternatives})


def _split_by_channel(
    part: OutputKind, matrix: NDArray[Any], named: Kind | None
) -> Iterator[OutputKind]:
    """Split off the channels that are nearly always low, which are scores or their logits."""
    some = _subsampled(matrix)
    medians, p90s = np.quantile(some, [0.5, 0.9], axis=1)
    highs, lows = matrix.max(axis=1), matrix.min(axis=1)
    is_score = (lows >= 0) & (highs <= 1) & (medians < 0.02)
    forms = np.select([is_score, (medians < _LOW_LOGIT) & (p90s < 0)], ["score", "logit"], "value")
    runs = [(form, len(list(run))) for form, run in groupby(forms.tolist())]
    if named == "values" or len(runs) > _MAX_PARTS:
        runs = [("value", len(matrix))]
    found: list[tuple[str, int, int]] = []
    start = 0
    for form, count in runs:
        top = highs[start : start + count].max()
        if (sigmoid(top) if form == "logit" else top) < 0.05:
            form = "value"
        first = found.pop()[1] if found and found[-1][0] == form else start
        start += count
        found.append((form, first, start))
    offset = part.channels[0] if part.channels else 0
    for form, first, stop in found:
        changes = {
            "kind": "values" if form == "value" else "scores",
            "is_logit": form == "logit",
            "channels": (offset + first, offset + stop) if found[1:] else part.channels,
        }
        yield part.model_copy(update=changes)
