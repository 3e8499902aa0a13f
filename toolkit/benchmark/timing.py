"""The worker's side of timing: one instance of one candidate, in its own process."""

import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

from toolkit import progress
from toolkit.backends import BACKENDS, Activity, Settings, Tensors
from toolkit.backends.batch_axes import at_measured_size, resized, with_batch_size
from toolkit.backends.checks.loading import blaming_the_model, open_unchecked
from toolkit.backends.checks.parity import read_cases
from toolkit.backends.checks.shapes import conform
from toolkit.benchmark.generation import Work, whole_call
from toolkit.benchmark.workload import count_calls, predicting_calls, read_calls
from toolkit.bundle import REFERENCE_FILE, Bundle, BundleInfo, TensorSpec
from toolkit.tasks import task_of

_WARM_UP_CALLS = 3
_WARM_UP_SECONDS = 0.3
_SETTLE_STEP, _SETTLE_LIMIT = 0.01, 2.0


@dataclass(frozen=True)
class TimingJob:
    """A candidate as its worker sees it."""

    bundle: Bundle
    backend: str
    threads: int
    batch: int
    length: int | None
    # A folder of cases to cycle through, in place of made-up inputs.
    cases: Path | None
    new_tokens: int | None = None


@dataclass(frozen=True)
class Turn:
    """One instance's share of one round."""

    latencies: list[float]
    seconds: float
    peak_rss_bytes: int
    # What the timed calls did, if they generate text or transcribe speech.
    work: Work | None = None


def is_token_input(spec: TensorSpec) -> bool:
    """Whether this input is a table of tokens, whose second axis `--seq-len` sets."""
    is_whole = "int" in spec.dtype or spec.dtype == "bool"
    return len(spec.shape) == 2 and is_whole and spec.batch_axis == 0


def timing_inputs(bundle: Bundle, batch: int, length: int | None) -> Tensors:
    """Repeat the first reference input to size. Dense kernels take as long on any values."""
    info = bundle.info
    tensors = dict(at_measured_size(info, read_cases(bundle.path)[0].inputs))
    tokens = next(filter(is_token_input, info.inputs), None)
    for spec in info.inputs:
        if length and tokens and (spec is tokens or spec.shape == tokens.shape):
            tensors[spec.name] = resized(tensors[spec.name], 1, length)
    return conform(info, with_batch_size(info, tensors, batch))


def _warn_of_guessed_sizes(info: BundleInfo, inputs: Tensors) -> None:
    for spec in info.inputs if info.task is None else ():
        is_signal = spec.dtype.startswith("float") and "mask" not in spec.name.lower()
        if is_signal and spec.free_axes and not spec.measured_at:
            sizes = "x".join(map(str, resized(inputs[spec.name], spec.batch_axis or 0, 1).shape))
            progress.warn(
                f"The size of the input {spec} is free, and is timed at {sizes} for each sample. "
                "Choose another with --shape."
            )


def changing_inputs(bundle: Bundle, batch: int, length: int | None) -> list[Tensors]:
    """Return the batches to time a model on. One is enough unless its time depends on values."""
    if (processor := task_of(bundle).processor).varies_timed_inputs:
        return processor.varied_batches(batch)
    return [timing_inputs(bundle, batch, length)]


# What `start` leaves for `take_turn`: the call to time, and how many calls make one pass over
# the cases.
_call: Callable[[], object]
_cycle: int
_work: list[Work] = []


def start(job: TimingJob) -> tuple[float, Activity | None]:
    """Load and warm up a model. Return the seconds to its first answer, and what its plugin did."""
    global _call, _cycle
    bundle, cases = job.bundle, job.cases
    if task_of(bundle).text_key:
        return _start_whole_calls(job), None
    if cases:
        # A workload of whole calls has no tensors, since each model prepares its own.
        found = (
            read_cases(cases) if (cases / REFERENCE_FILE).exists() else read_cases(bundle.path)[:1]
        )
        inputs = [conform(bundle.info, case.inputs) for case in found]
    else:
        # Made-up inputs say nothing of how often a cascade answers early.
        bundle, inputs = bundle.worst_case(), changing_inputs(bundle, job.batch, job.length)
        _warn_of_guessed_sizes(bundle.info, inputs[0])
    _cycle, backend = (count_calls(cases) or len(inputs)) if cases else 1, BACKENDS[job.backend]
    with blaming_the_model(f"run {bundle.info.name} on {job.backend}"):
        backend.import_runtime()
        began = time.perf_counter()
        session = open_unchecked(bundle, backend, Settings(job.threads, fixed_shapes=_cycle == 1))
        calls = predicting_calls(cases, bundle, session) if cases else []
        calls = calls or [partial(session.infer, own) for own in inputs]
        turns = cycle(calls)
        _call = lambda: next(turns)()  # noqa: E731
        _call()
        load_seconds = time.perf_counter() - began
        activity = backend.activity(session, inputs[0])
        repeat(_call, _WARM_UP_SECONDS, max(_WARM_UP_CALLS, _cycle))
    settle()
    return load_seconds, activity


def _start_whole_calls(job: TimingJob) -> float:
    """Do what `start` does for a task that writes text, of which all of `predict` is timed."""
    global _call, _cycle
    task, backend = task_of(job.bundle), BACKENDS[job.backend]
    batches = read_calls(job.cases) if job.cases else []
    batches = batches or [task.made_up_call(job.batch, job.length, job.new_tokens)]
    with blaming_the_model(f"run {task.info.name} on {job.backend}"):
        backend.import_runtime()
        began = time.perf_counter()
        # The same prompts come again and again here, and each must be read in full.
        settings = Settings(job.threads, reuses_prefixes=False)
        session = open_unchecked(job.bundle, backend, settings)
        turns = cycle([whole_call(task, session, own) for own in batches])
        _call, _cycle = lambda: _work.append(next(turns)()), len(batches)
        _call()
    load_seconds = time.perf_counter() - began
    settle()
    return load_seconds


def take_turn(seconds: float) -> Turn:
    """Time the model that `start` loaded, for about `seconds`."""
    _work.clear()
    latencies, elapsed = timed_turn(_call, seconds, _cycle)
    work = sum(_work[-len(latencies) :], Work()) if _work else None
    return Turn(latencies, elapsed, peak_rss_bytes(), work)


def timed_turn(
    call: Callable[[], object], seconds: float, whole: int = 1
) -> tuple[list[float], float]:
    """Time calls after one that is not counted, and return their latencies and their total.

    The calls come in multiples of `whole`, so that every turn sees the same mix of inputs.
    """
    # The last candidate's weights fill the caches, and this one's threads are asleep.
    first, _ = repeat(call, 0, 1)
    # A call that outlasts the turn hides that cost, and is too slow to throw away.
    result = (
        (first, first[0]) if first[0] > seconds and whole == 1 else repeat(call, seconds, 1, whole)
    )
    settle()
    return result


def repeat(
    call: Callable[[], object], seconds: float, at_least: int, whole: int = 1
) -> tuple[list[float], float]:
    latencies: list[float] = []
    began = last = time.perf_counter()
    while last - began < seconds or len(latencies) < at_least or len(latencies) % whole:
        call()
        now = time.perf_counter()
        latencies.append(now - last)
        last = now
    return latencies, last - began


def settle() -> None:
    """Wait until this process's threads stop spinning, so that the next one has the cores."""
    deadline = time.monotonic() + _SETTLE_LIMIT
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(_SETTLE_STEP)
        if time.process_time() - used < _SETTLE_STEP / 10:
            return


def peak_rss_bytes() -> int:
    # On Linux, getrusage would also count what the parent held when it started this process.
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
