"""The self-check: comparing an int8 graph with float on calibration samples, output by output."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from toolkit.agreement.comparison import Compared, compare
from toolkit.agreement.recording import Kinds, Recorder, Recording
from toolkit.backends import Tensors
from toolkit.bundle import Bundle, OutputKind, TensorSpec
from toolkit.bundle.output_kinds import Kind
from toolkit.compression.calibration.samples import Calibration
from toolkit.graph.nodes import name_of
from toolkit.graph.output_parts import before_selection, output_parts
from toolkit.graph.runtime import evaluate, open_model
from toolkit.tasks import SampleScores, task_of

# The points that an output may lose. Close calls make classes and scores flip at little noise.
DEFAULT_DROPS: dict[Kind, float] = {"values": 1, "embedding": 2, "classes": 5, "scores": 10}
# A detector is judged by its scores. Most of its boxes and classes belong to no object.
_BESIDE_SCORES: dict[Kind, float] = DEFAULT_DROPS | {"values": 5, "classes": 10}
# With few positions a count says little, so the classes' logits must be this close too.
_FEW_POSITIONS, _MIN_SNR_DB = 1000, 10.0
# A sound model fails by chance once in a hundred times at most.
_Z = 2.33
# An output with this many channels is unlikely to hold a regression's values.
_MANY_CHANNELS = 100

# The operations to spend on one pass over the samples that are held back.
_FLOPS = 5e11
_MIN_SAMPLES, _MAX_SAMPLES, _HELD_BACK_PART = 16, 256, 5


@dataclass(frozen=True)
class Split:
    """The samples to calibrate on, those to check on, and how many of the latter are unseen."""

    calibration: Calibration
    checking: Calibration
    held_back: int


def split(calibration: Calibration, flops: int) -> Split:
    """Hold back up to a fifth, evenly spread. If that is very few, others are checked on too."""
    count = calibration.count
    affordable = min(max(int(_FLOPS / flops), _MIN_SAMPLES), _MAX_SAMPLES)
    wanted = min(count // _HELD_BACK_PART, affordable)
    held = {(2 * index + 1) * count // (2 * wanted) for index in range(wanted)}
    others = [row for row in range(count) if row not in held]
    checked = sorted([*held, *others[: max(_MIN_SAMPLES - wanted, 0)]])
    return Split(calibration.only(others), calibration.only(checked), wanted)


@dataclass(frozen=True)
class Fault:
    """An output, or a part of one, that is too far from float's."""

    compared: Compared
    # The share of its squared error that would be within the limit.
    allowed_share: float
    message: str
    # The squared error at the limit, as a share of the signal, where the limit says that.
    allowed_error: float = math.inf


class Reference:
    """Float's outputs on some samples, which changed graphs are compared with."""

    def __init__(
        self, bundle: Bundle, model: ir.Model, samples: Calibration, kinds: Kinds | None
    ) -> None:
        self._inputs = list(samples.inputs(bundle))
        self._task = task_of(_with_compared_outputs(bundle, model, self._inputs[0]))
        self.recording = self.record(model, kinds)

    @property
    def samples(self) -> int:
        return len(self._inputs)

    def record(self, model: ir.Model, kinds: Kinds | None) -> Recording:
        session = open_model(model, [spec.name for spec in self._task.info.outputs])
        recorder = Recorder(self._task, kinds)
        for place, inputs in enumerate(self._inputs):
            recorder.add([place], inputs, session.infer(inputs))
        return recorder.recording()

    def compare(self, model: ir.Model) -> list[Compared]:
        return compare(self.record(model, self.recording.kinds), self.recording)

    def faults(
        self, outputs: Sequence[Compared], max_drop: float | None, *, slack: float = 1
    ) -> list[Fault]:
        """Return the outputs that are over their limits, the worst first.

        `slack` multiplies the default limits.
        """
        found: list[Fault] = []
        has_scores = any(own.kind.kind == "scores" for own in outputs)
        drops = (_BESIDE_SCORES if has_scores else DEFAULT_DROPS) | self._task.self_check_drops()
        for own, summaries in zip(outputs, self.recording.summaries, strict=True):
            if own.sample_scores is None:
                continue
            readings = {own.kind.kind: own.sample_scores}
            if summaries[0].channels < _MANY_CHANNELS:
                readings |= own.alternatives
            faults = (
                _over_limit(own, kind, sample_scores, max_drop, 0)
                if max_drop is not None
                else _over_default(own, kind, sample_scores, drops[kind], slack)
                for kind, sample_scores in readings.items()
            )
            found += sorted(filter(None, faults), key=lambda fault: fault.allowed_share)[:1]
        return sorted(found, key=lambda fault: fault.allowed_share)


def _with_compared_outputs(bundle: Bundle, model: ir.Model, inputs: Tensors) -> Bundle:
    """Return the Bundle with the tensors to compare as its outputs.

    Rows that the model picks and sorts may merely move, so what it picks from is compared instead.
    """
    info = bundle.info
    picked = {kind.output for kind in info.output_kinds if kind.is_selected}
    arrays = evaluate(model, inputs, before_selection(model, picked)) if picked else {}
    values = {name_of(value): array for value, array in arrays.items()}
    names = [name for name, value in values.items() if value.dtype.kind == "f"]
    if not names:
        return bundle
    specs = {spec.name: spec for spec in info.outputs}
    for name in (name for name in names if name not in specs):
        batch_axis = 0 if values[name].shape[:1] == (info.fixed_batch or 1,) else None
        specs[name] = TensorSpec(name=name, dtype="float32", shape=(), batch_axis=batch_axis)
    inner = [name for name in specs if all(spec.name != name for spec in info.outputs)]
    kinds = [
        *(own for own in info.output_kinds if own.output not in picked),
        *(OutputKind(output=name, kind="ignore", is_given=True) for name in picked),
        *output_parts(model, inputs, inner),
    ]
    changes = {"outputs": tuple(specs.values()), "output_kinds": tuple(kinds)}
    return Bundle(bundle.path, info.model_copy(update=changes))


def _over_limit(
    output: Compared, kind: Kind, sample_scores: SampleScores, limit: float, chance: float
) -> Fault | None:
    drop = 100 - sample_scores.points
    if drop <= limit + chance + 1e-9:
        return None
    # The share of answers that flip grows with the error's size, which is its square root.
    share = (limit / drop) ** (2 if _is_count(kind, sample_scores) else 1)
    words = f"{output.kind.name} loses {drop:.3g} points as {kind}, and the limit is {limit:g}"
    return Fault(output, share, words, limit / 100 if kind == "values" else math.inf)


def _over_default(
    output: Compared, kind: Kind, sample_scores: SampleScores, limit: float, slack: float
) -> Fault | None:
    limit *= slack
    if fault := _over_limit(
        output, kind, sample_scores, limit, _by_chance(kind, sample_scores, limit)
    ):
        return fault
    snr, least = output.snr_db, _MIN_SNR_DB - 10 * math.log10(slack)
    if (
        kind != "classes"
        or output.kind.channels
        or _counted(sample_scores) >= _FEW_POSITIONS
        or snr is None
        or snr >= least
    ):
        return None
    words = f"{output.kind.name} is at {snr:.1f} dB, and classes need {least:.0f}"
    return Fault(output, 10 ** ((snr - least) / 10), words)


def _is_count(kind: Kind, sample_scores: SampleScores) -> bool:
    """Where float finds nothing, scores are compared as values, and then nothing is counted."""
    return kind in ("classes", "scores") and (
        sample_scores.rows.dtype == bool or sample_scores.rows.ndim > 1
    )


def _counted(sample_scores: SampleScores) -> int:
    return (
        int(sample_scores.rows[:, 1].sum())
        if sample_scores.rows.ndim > 1
        else len(sample_scores.rows)
    )


def _by_chance(kind: Kind, sample_scores: SampleScores, limit: float) -> float:
    """Return how far over the limit a count may be by chance alone."""
    is_vectors = kind == "embedding" and sample_scores.rows.ndim > 1
    if _is_count(kind, sample_scores):
        counted = _counted(sample_scores)
    elif is_vectors and 100 - 100 * sample_scores.rows[:, 0].mean() <= limit:
        # The cosine holds, so only the count of kept neighbours is in question.
        counted = len(sample_scores.rows)
    else:
        return 0.0
    return _Z * math.sqrt(limit * max(100 - limit, 0) / max(counted, 1))


def saved_kinds(bundle: Bundle, judged: Iterable[OutputKind]) -> Kinds:
    """Return the Bundle's output kinds, with the guessed ones replaced by what samples showed."""
    known, seen = bundle.info.output_kinds, list(judged)
    kinds: list[OutputKind] = []
    for spec in bundle.info.outputs:
        own = [kind for kind in known if kind.output == spec.name]
        is_kept = any(kind.is_given or kind.is_selected for kind in own)
        kinds += own if is_kept else [kind for kind in seen if kind.output == spec.name]
    return tuple(kinds)
