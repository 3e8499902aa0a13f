"""Comparing every output of a model with a baseline's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from toolkit import progress
from toolkit.agreement import metrics
from toolkit.agreement.metrics import Summaries
from toolkit.agreement.recording import Kinds, Recorded
from toolkit.bundle import Bundle, BundleInfo, OutputAgreement, OutputKind
from toolkit.bundle.output_kinds import Kind
from toolkit.errors import InputError
from toolkit.tasks import SampleScores, Task


@dataclass(frozen=True)
class Compared:
    """One output, or one part of it, against the baseline's."""

    kind: OutputKind
    # None for an output that is ignored.
    sample_scores: SampleScores | None = None
    snr_db: float | None = None
    # The agreement under each other kind that the output could be.
    alternatives: Mapping[Kind, SampleScores] = field(default_factory=dict)
    # Why a low agreement would not prove that the model is worse.
    doubt: str | None = None

    @property
    def agreement(self) -> float | None:
        return None if self.sample_scores is None else self.sample_scores.points

    @property
    def strictest(self) -> SampleScores | None:
        by_kind = [*filter(None, [self.sample_scores]), *self.alternatives.values()]
        return min(by_kind, key=lambda sample_scores: sample_scores.points, default=None)

    def is_within(self, max_drop: float) -> bool | None:
        return self.summary().is_within(max_drop)

    def undecided(self) -> str:
        """Say why there is no verdict, and name the option that would give one."""
        name = self.kind.output
        if self.doubt:
            if self.kind.kind == "scores":
                return (
                    f"{self.doubt} Give data in which it finds something, or compare the output "
                    f"with --output-kind {name}=values."
                )
            return (
                f"{self.doubt} Leave it out with --output-kind {name}=ignore, or compare it row "
                f"by row with --output-kind {name}={self.kind.kind}."
            )
        assert self.sample_scores
        by_kind = {self.kind.kind: self.sample_scores, **self.alternatives}
        figures = " and ".join(f"{own.points:.1f} as {kind}" for kind, own in by_kind.items())
        options = " or ".join(f"--output-kind {name}={kind}" for kind in by_kind)
        return f"The output {self.kind.name} agrees {figures}. Say which it is with {options}."

    def summary(self) -> OutputAgreement:
        kind = self.kind
        return OutputAgreement(
            name=kind.output,
            kind=kind.kind,
            axis=kind.axis,
            channels=kind.channels,
            agreement=self.agreement,
            snr_db=None if self.snr_db is None else round(self.snr_db, 2),
            alternatives={
                name: sample_scores.points for name, sample_scores in self.alternatives.items()
            },
            doubt=self.doubt,
        )


def compare(ours: Recorded, theirs: Recorded, task: Task | None = None) -> list[Compared]:
    """Compare every output. A `task` that compares answers judges the outputs that it decodes."""
    decoded = task.decoded_outputs() if task and task.compares_answers else {}
    by_answers = task.agreement(ours.answers, theirs.answers) if task and decoded else None
    found = []
    for kind, mine, reference in zip(ours.kinds, ours.summaries, theirs.summaries, strict=True):
        if kind.output in decoded and not kind.is_given:
            # A model with a smaller input or fewer queries has fewer values.
            is_alike = mine and len(mine) == len(reference) and _size(mine) == _size(reference)
            snr_db = metrics.value_errors(kind, mine, reference).snr_db if is_alike else None
            found.append(Compared(kind, by_answers, snr_db))
        elif kind.kind == "ignore" or not mine or not reference:
            found.append(Compared(kind.model_copy(update={"kind": "ignore"})))
        elif len(mine) != len(reference):
            found.append(Compared(kind, SampleScores(np.zeros(len(reference)))))
        else:
            found.append(_compare_output(kind, mine, reference))
    return found


def worst(outputs: Sequence[Compared], *, strictly: bool = False) -> SampleScores | None:
    """Return the worst output's scores. `strictly` counts every kind that an output could be."""
    sample_scores = filter(
        None, (own.strictest if strictly else own.sample_scores for own in outputs)
    )
    return min(sample_scores, key=lambda own: own.points, default=None)


def with_kinds_given_for(baseline: Bundle, model: BundleInfo) -> Bundle:
    """Return the baseline, with the kinds that the user gave for the model's outputs."""
    names, info = _match_outputs(model, baseline.info), baseline.info
    given = _rename_outputs(
        tuple(k for k in model.output_kinds if k.is_given and k.output in names), names
    )
    kept = (own for own in info.output_kinds if all(own.output != k.output for k in given))
    return replace(baseline, info=info.model_copy(update={"output_kinds": (*kept, *given)}))


def kinds_for(model: BundleInfo, baseline: BundleInfo, kinds: Kinds) -> Kinds:
    """Rename the baseline's `kinds` for the model, and warn of outputs that only one has."""
    names = _match_outputs(baseline, model)
    if not names:
        raise InputError(
            f"{model.name} and the baseline {baseline.name} have no output in common.",
            "Give --baseline the model that this one was made from.",
        )
    for owner, matched in ((baseline, names.keys()), (model, set(names.values()))):
        if lone := [spec.name for spec in owner.outputs if spec.name not in matched]:
            progress.warn(f"Only {owner.name} has {', '.join(lone)}, so that is not compared.")
    return _rename_outputs(kinds, names)


def _match_outputs(first: BundleInfo, second: BundleInfo) -> dict[str, str]:
    """Match each output of `first` with one of `second`: by name, or else by position."""
    ours, theirs = ([spec.name for spec in info.outputs] for info in (first, second))
    names = {name: name for name in ours if name in theirs}
    main = first.main_output.name, second.main_output.name
    if (first.task or not names) and main[0] not in names and main[1] not in names:
        names |= dict([main]) if first.task or len(ours) != len(theirs) else {}
    rest = [n for n in ours if n not in names], [n for n in theirs if n not in names.values()]
    return names | dict(zip(*rest, strict=True)) if len(rest[0]) == len(rest[1]) else names


def _rename_outputs(kinds: Kinds, names: Mapping[str, str]) -> Kinds:
    return tuple(k.model_copy(update={"output": names.get(k.output, k.output)}) for k in kinds)


def _compare_output(kind: OutputKind, ours: Summaries, theirs: Summaries) -> Compared:
    errors, doubt = metrics.value_errors(kind, ours, theirs), None

    def scores_as(candidate: Kind) -> SampleScores | None:
        if candidate == "classes":
            return metrics.class_agreement(ours, theirs)
        if candidate == "embedding":
            return metrics.vector_agreement(ours, theirs)
        return (
            metrics.score_agreement(ours, theirs)
            if candidate == "scores"
            else errors.sample_scores()
        )

    sample_scores = scores_as(kind.kind)
    if sample_scores is None:
        sample_scores = errors.sample_scores()
        if not kind.is_logit:
            doubt = f"The baseline finds nothing in {kind.name} on this data."
    elif kind.kind == "scores" and kind.is_logit and not kind.is_given:
        # Values that merely lie below zero look like logits, so they must be close as values too.
        sample_scores = min(sample_scores, errors.sample_scores(), key=lambda own: own.points)
    if kind.is_selected and kind.kind != "scores" and not kind.is_given:
        doubt = f"The model picks and sorts the rows of {kind.name}, so they may have only moved."
    others = {candidate: own for candidate in kind.alternatives if (own := scores_as(candidate))}
    return Compared(kind, sample_scores, errors.snr_db, others, doubt)


def _size(summaries: metrics.Summaries) -> tuple[int, int]:
    first = next(iter(summaries))
    return first.channels, first.positions
