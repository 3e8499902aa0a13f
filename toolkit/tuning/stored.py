"""Candidates that cost no time to make, because `get` or an earlier run left them in the store."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from toolkit import progress
from toolkit.bundle import Bundle, open_bundle
from toolkit.hardware import Machine
from toolkit.models.store import accuracy_of
from toolkit.models.stored_variants import calibration_samples, stored_variants
from toolkit.tuning.split import Parts
from toolkit.tuning.trials import Trial

STORED = "stored"
# From this budget up, in seconds, the search has the time to make its own candidates.
SHORT_BUDGET = 900
_MAX_STORED = 3


def stored_trials(
    base: Bundle, parts: Parts, cpus: Sequence[Machine], max_drop: float
) -> Iterator[tuple[Trial, Callable[[], Bundle]]]:
    """Yield the most promising stored variants that suit `cpus` and that `parts` can confirm."""
    usable, reasons = {}, []
    for variant in stored_variants(base):
        target, samples = variant.info.target, calibration_samples(variant)
        if target and not all(target.suits(cpu.features) for cpu in cpus):
            continue
        label = f"A stored {variant.info.variant} variant is not tried"
        if samples is None:
            reasons.append(f"{label}, as the samples that calibrated it are not on record.")
        elif not samples.isdisjoint(parts.confirm.digests):
            reasons.append(f"{label}, as it was calibrated on samples that would confirm it.")
        else:
            usable[variant.checksum] = variant
    for reason in dict.fromkeys(reasons):
        progress.note(reason)
    names: list[str] = []
    for variant in sorted(usable.values(), key=partial(_rank, max_drop))[:_MAX_STORED]:
        trial, pruning = Trial(variant.info.variant, STORED), variant.info.pruning
        if pruning:
            trial.prune, trial.positions = round(pruning.ratio, 2), pruning.positions
        names.append(str(trial))
        if (count := names.count(str(trial))) > 1:
            trial.method = f"{STORED} {count}"
        yield trial, partial(open_bundle, variant.path)


def without_repeats(trials: Sequence[Trial], stored: Sequence[Trial]) -> list[Trial]:
    """Leave out each `stored` trial whose Bundle the search has made and scored too."""
    made = {
        own.bundle.checksum for own in trials if own not in stored and own.bundle and own.search
    }
    return [t for t in trials if not (t in stored and t.bundle and t.bundle.checksum in made)]


def _rank(max_drop: float, variant: Bundle) -> tuple[int, float]:
    """Put first the most pruned of those measured within `max_drop`, then the unmeasured ones."""
    accuracy, pruning = accuracy_of(variant), variant.info.pruning
    ratio = pruning.ratio if pruning else 0.0
    if accuracy is None:
        return 1, ratio
    return (0, -ratio) if accuracy.drop <= max_drop else (2, accuracy.drop)
