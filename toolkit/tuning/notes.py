"""The sentences that tell the user how far to trust the outcome of `tune`."""

from collections.abc import Iterator

from toolkit.tuning.run import TuningRun


def notes_on(run: TuningRun, is_for_another_cpu: bool) -> Iterator[str]:
    """Yield what limited the run, and why it has no gain if it has none."""
    if run.trials[0].variant != "float":
        yield f"The model is {run.trials[0].variant} already, so only its settings were tuned."
    elif run.labels is None:
        yield "No labels were used, so the drop is 100 minus the agreement with float."
    refused = (each.confirmed or each.search for each in run.trials if each.refusal)
    uncertainties = {
        o.output_kind.name: o.uncertainty for each in refused if each for o in each.outputs
    }
    yield from filter(None, uncertainties.values())
    if run.chosen.speedup is None:
        yield "The time ran out before anything was timed. Run it again, or raise --budget."
    elif run.is_cut_short:
        yield "The budget ended the search. Run it again to go on, or raise --budget."
    yield from dict.fromkeys(run.notes)
    if run.chosen.setting.trial.cascade:
        yield "A cascade's speed and accuracy hold for inputs like this data. See `serve --audit`."
    if (bundle := run.chosen.setting.trial.bundle) and bundle.info.rescoring:
        yield f"For a query, it scores {bundle.info.rescoring}. That suits documents like these."
    elif run.parts.search.examples.corpus and (tokens := run.chosen.setting.trial.positions):
        yield f"It embeds only the first {tokens} of a text. That suits documents like these."
    if note := _no_gain(run):
        yield note
    if is_for_another_cpu:
        yield f"The timings are from elsewhere: from this machine, not from {run.target.name}."


def _no_gain(run: TuningRun) -> str | None:
    """Say so if float is chosen because the variants that were accurate enough were no faster."""
    base, chosen = run.trials[0], run.chosen
    variants = [
        timing
        for setting, timing in run.timings.items()
        if timing.speedup and setting.trial.variant != base.variant and not setting.trial.refusal
    ]
    if chosen.setting.trial is not base or not variants or any(t.beats(chosen) for t in variants):
        return None
    best = max(variants, key=lambda timing: timing.speed)
    # Only the choice is timed in other layouts, so its speed in the variant's own is the measure.
    alike = (own for s, own in run.timings.items() if s.trial is base and own.speedup)
    speeds = [own.speed for own in alike if own.setting.layout.shape == best.setting.layout.shape]
    ratio = best.speed / max(speeds, default=chosen.speed)
    margin = " by more than the noise" if ratio > 1 else ""
    return (
        f"{best.setting.trial} is not faster than float here{margin} (it ran at {ratio:.2f}x "
        "float's speed), so float is chosen."
    )


def too_little_data(run: TuningRun) -> str | None:
    """Say so if the data cannot show whether the drop of the choice is within the limit."""
    gate, trial = run.gate, run.chosen.setting.trial
    # Under --strict, a candidate may have been refused only because its interval is wide.
    fell_back_to_float = gate.strict and trial is run.trials[0] and trial.variant == "float"
    unsure = [
        found
        for other in run.trials[1:]
        if (other is trial or fell_back_to_float) and (found := other.confirmed or other.search)
        if found.drop.value <= gate.max_drop < found.drop.high
    ]
    if not unsure and (gate.can_pass or not fell_back_to_float):
        return None
    needed = gate.samples_to_tell(min((found.changed for found in unsure), default=0))
    return (
        f"The data is too small to tell whether the true drop is within {gate.max_drop:g}: "
        f"{gate.samples:,} samples confirm"
        + (f", and it would take about {needed:,}." if needed else ".")
    )
