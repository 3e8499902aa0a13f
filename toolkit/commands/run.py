"""`toolkit run`: a task's predictions for inputs of any number, on all cores."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from toolkit import progress
from toolkit.backends import Backend
from toolkit.bundle import Bundle
from toolkit.files import using_home
from toolkit.hardware import Machine, detect
from toolkit.inference.kept_columns import checked, column_names, with_kept_columns
from toolkit.inference.model import Model, prepared, runs_here, threads_allowed
from toolkit.models.resolve import ModelName, ModelOptions, resolve
from toolkit.models.tuned import tuned_settings
from toolkit.models.variants import VariantOptions
from toolkit.tasks import task_of
from toolkit.tasks.base import Prediction
from toolkit.tasks.engine import Engine

# With fewer inputs for each, cores would stand idle while the last batches finish.
_INPUTS_A_LANE = 64


def run(
    model: ModelName,
    inputs: Sequence[str],
    task_options: Mapping[str, Any],
    *,
    variant: str | None,
    backend: str | None,
    keep_columns: str | Sequence[str] | None = None,
    **other_options: Any,
) -> Generator[list[Prediction], None, None]:
    """A chunk at a time, in the inputs' order. Each prediction has its `input`.

    `keep_columns` names the input's columns to carry into each, or is "all".
    """
    with using_home():
        options = VariantOptions.taken_from(other_options, [variant], detect())
        origin = resolve(model, ModelOptions(**other_options))
        kind = origin.task_type()
        kind.options.of(asked := {**kind.run_options, **task_options})
        with progress.step("Reading the inputs"):
            keep = column_names(keep_columns)
            feed = kind.from_arguments(inputs, replace(options.columns, keep=keep))
            chunks = (replace(chunk, options=asked) for chunk in checked(feed.chunks, keep))
            kind.check_asked(first := next(chunks))
        origin.check_conversion(first, [backend])
        bundle, runtime = prepared(origin, variant, backend, options)
        threads, lanes = _layout(bundle, runtime, options.machine, feed.count or 0)
        info, task = bundle.info, task_of(bundle)
        if info.text is None and (options.columns.text or options.columns.text_pair):
            progress.warn(f"{info.name} reads no texts, so the columns of texts are not used.")
        with (
            progress.step(f"Running {info.name} ({info.variant})", feed.count) as advance,
            Model(bundle, runtime, threads) as loaded,
            Engine(info, loaded, advance, lanes=lanes, keeps_outputs=True) as engine,
        ):
            for chunk in chain([first], chunks):
                found = task.predict(engine, chunk)
                pairs = (
                    [{"pair": pair} for pair in chunk.pairs] if chunk.pairs else [{}] * len(chunk)
                )
                rows = zip(task.shown(chunk), pairs, found, strict=True)
                whole = [{"input": text, **pair, **own} for text, pair, own in rows]
                yield list(map(with_kept_columns, whole, chunk.kept)) if chunk.kept else whole


def _layout(bundle: Bundle, runtime: Backend, machine: Machine, count: int) -> tuple[int, int]:
    """The threads of the model, and how many batches are in it at once.

    A core for each batch wastes least, as no thread waits for another.
    """
    cores = threads_allowed(machine)
    if (
        runtime.is_reentrant
        and runs_here(runtime)
        and not bundle.info.table
        and count >= _INPUTS_A_LANE * cores
    ):
        return 1, cores
    tuned = tuned_settings(bundle.info, machine)
    return min(cores, tuned.threads_alone(machine)) if tuned else cores, 1
