"""Ways to run tune whose outcome does not depend on the machine's speed, and which are quick.

A short budget would make tune quick too, but a slow machine would then get less far. So the tests
give it AMPLE_BUDGET, and shorten or replace the timing, which is what takes most of the time.
"""

import math
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean
from unittest.mock import patch

from click.testing import CliRunner

from tests.outcomes import Ran
from toolkit.cli.main import cli
from toolkit.models.steps.quantize import Quantize
from toolkit.results.records import Percentiles
from toolkit.results.statistics import Estimate
from toolkit.tuning import cascades
from toolkit.tuning.distilling import Distiller
from toolkit.tuning.run import TuningRun
from toolkit.tuning.search import Search
from toolkit.tuning.timing import Timer, Timing

AMPLE_BUDGET = 3600

_really_time, _really_probe = Timer._time_together, cascades.CascadeSearch._probe


def run_in_this_process(*arguments):
    """Run the command here, where the patches below have effect."""
    done = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    return Ran(done.exit_code, done.stdout, done.stderr)


def without_search():
    """Tune makes no variants of its own."""
    return patch.object(TuningRun, "_compress", lambda *_: None)


def only_plain_int8():
    """Tune makes round-to-nearest int8, and no other variant."""

    def compress(run, scorer, context):
        Search(run.trials, scorer, context).try_steps([Quantize("plain")], context)

    return patch.object(TuningRun, "_compress", compress)


def without_training():
    """Tune trains nothing, and so needs no torch."""
    return patch.object(Distiller, "_why_no_training", lambda _: "The test trains nothing.")


def _time_briefly(timer, settings, _seconds):
    return _really_time(timer, settings, 0.02)


def brief_timings():
    """Every setting is really timed, but too briefly to tell which is the fastest."""
    return patch.object(Timer, "_time_together", _time_briefly)


def scripted_latency_ms(setting, reference):
    """Float takes 10 ms. int8 and pruning save time, and other layouts than the first lose it."""
    latency = 10 * (1 - (setting.trial.prune or 0)) * math.sqrt(setting.batch)
    if "int8" in setting.trial.variant:
        latency /= 2
    if setting.trial.cascade:
        last = len(setting.trial.bundle.info.cascade.stages)
        latency *= 0.1 + fmean(stage == last for stage in setting.trial.stages)
    if setting.layout.shape != reference.layout.shape:
        latency *= 2
    return latency


@contextmanager
def scripted_timings(*, also_run=False):
    """Timings come from `scripted_latency_ms`. With `also_run`, each setting must really run."""

    def time_by_script(timer, settings, seconds):
        if also_run:
            assert not any(timing.error for timing in _time_briefly(timer, settings, seconds))
        reference = settings[0]
        for setting in settings:
            latency = scripted_latency_ms(setting, reference)
            speedup = setting.batch * scripted_latency_ms(reference, reference) / latency
            yield Timing(
                setting,
                Percentiles(latency, latency, latency),
                1000 * setting.batch / latency,
                Estimate(speedup, speedup, speedup),
            )

    def probe_by_script(search, title, job, bundle, *others, **options):
        found = _really_probe(search, title, job, bundle, *others, **options)
        return replace(found, seconds=1 if others else 5 if bundle.info.quantization else 10)

    with (
        patch.object(Timer, "_time_together", time_by_script),
        patch.object(cascades.CascadeSearch, "_probe", probe_by_script),
    ):
        yield
