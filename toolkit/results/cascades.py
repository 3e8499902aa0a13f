"""What Results say about cascades: each stage's share, the guarantee, and audits."""

from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.bundle import BundleInfo
from toolkit.bundle.cascade import EXCERPT_STAGE, LAST_STAGE
from toolkit.results.statistics import CONFIDENCE, binomial_upper_bound, proportion


@dataclass(frozen=True)
class StageShare:
    name: str
    # The part of the inputs that it answered, from 0 to 1.
    share: float
    # The least confidence at which it answers. The last stage has none.
    threshold: float | None

    def __str__(self) -> str:
        return f"{self.name} {self.share:.0%}"


def stage_shares(info: BundleInfo, counts: Sequence[int]) -> tuple[StageShare, ...]:
    """Describe a cascade's stages from the answers that each gave. A single model has none."""
    if rule := info.rescoring:
        # A reranker's cascade rescores a set share of the documents, and has no threshold.
        share = min(rule.count / rule.depth, 1)
        return StageShare(EXCERPT_STAGE, 1 - share, None), StageShare(LAST_STAGE, share, None)
    if info.cascade is None or not sum(counts):
        return ()
    thresholds = [*(stage.threshold for stage in info.cascade.stages), None]
    return tuple(
        StageShare(name, count / sum(counts), threshold)
        for name, count, threshold in zip(info.cascade.stage_names, counts, thresholds, strict=True)
    )


@dataclass(frozen=True)
class Guarantee:
    """With this confidence, at most `upper` percent of the answers differ from the source's."""

    max_changed: float
    confidence: float
    # The distinct unseen inputs that were tested, and how many of their answers changed.
    samples: int
    changed: int
    upper: float

    @classmethod
    def tested(cls, max_changed: float, changed: int, samples: int) -> "Guarantee":
        upper = binomial_upper_bound(changed, samples)
        return cls(max_changed, CONFIDENCE, samples, changed, upper)

    @property
    def holds(self) -> bool:
        return self.upper <= self.max_changed

    def __str__(self) -> str:
        return (
            f"{self.changed:,} of {self.samples:,} unseen answers changed, so with "
            f"{self.confidence:.0%} confidence at most {self.upper:.2f}% do"
        )


@dataclass(frozen=True)
class Audit:
    """Early answers that were checked against the last stage."""

    audited: int
    disagreements: int
    # The percentage of all answers that this makes, and the most that tuning led one to expect.
    changed: float
    bound: float | None
    # Whether `changed` is over `bound` by more than chance explains.
    is_past_bound: bool

    @classmethod
    def of(cls, info: BundleInfo, early_share: float, audited: int, disagreements: int) -> "Audit":
        bound = info.tuning.max_changed if info.tuning else None
        least = proportion(disagreements, audited).low if audited else 0
        changed = 100 * early_share * disagreements / max(audited, 1)
        is_past = bound is not None and early_share * least > bound
        return cls(audited, disagreements, changed, bound, is_past)

    def __str__(self) -> str:
        bound = "" if self.bound is None else f"; the bound is {self.bound:.2g}%"
        return (
            f"the last stage disagrees with {self.disagreements:,} of {self.audited:,} early "
            f"answers, which changes {self.changed:.1f}% of all answers{bound}"
        )

    def warning(self, model: str) -> str:
        return (
            f"{model} is past its bound: {self}. These inputs differ from those that it was tuned "
            "on. Tune it on them, or use --no-cascade."
        )
