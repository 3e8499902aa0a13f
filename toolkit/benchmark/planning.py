"""Expanding the lists that `bench` was given into rows, each with a candidate to time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from toolkit import progress
from toolkit.backends import Backend
from toolkit.benchmark.choices import variants_named
from toolkit.benchmark.rounds import Candidate
from toolkit.benchmark.timing import is_token_input
from toolkit.bundle import Bundle
from toolkit.deploy.executors import Executor, Launcher
from toolkit.errors import InputError, ToolkitError
from toolkit.hardware import Machine, plan_layout
from toolkit.models.origin import Origin
from toolkit.models.prepare import check_conversion, prepare_for
from toolkit.models.recipes import Recipes
from toolkit.models.store import accuracy_of
from toolkit.models.tuned import TunedSettings, tuned_settings
from toolkit.results.records import BenchRow
from toolkit.tasks import task_type_of
from toolkit.tasks.generation.generating import TIMED_NEW_TOKENS

Instances = int | Literal["auto"]

DEFAULT_LENGTH = 128
DEFAULT_SECONDS = 5.0
MAX_ROWS = 256

_ESTIMATOR_BATCHES = (1, 10, 100, 1000, 10_000)
_ESTIMATOR_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The settings to combine. An empty list of names, or a None, stands for the default."""

    variants: Sequence[str]
    lengths: Sequence[int | None]
    batches: Sequence[int | None]
    threads: Sequence[int | None]
    instances: Sequence[Instances | None]
    # The seconds of timing for each row, and the seconds of silence after which a row has hung.
    duration: float | None
    timeout: float
    new_tokens: Sequence[int | None] = (None,)

    def __post_init__(self) -> None:
        for name, values in self.sizes().items():
            unset = (None, "auto") if name == "instances" else (None,)
            for value in values:
                if value not in unset and not (isinstance(value, int) and value >= 1):
                    raise InputError(f"{name} cannot be {value!r}.", "Use whole numbers from 1 up.")
        times = [self.timeout] if self.duration is None else [self.timeout, self.duration]
        if not all(isinstance(time, int | float) and 0 < time < math.inf for time in times):
            raise InputError(
                "The duration and the timeout must be above zero.", "They are in seconds."
            )

    def sizes(self) -> dict[str, Sequence[Instances | None]]:
        """Return the lists of numbers, under the names of their options."""
        return {
            "seq_len": self.lengths,
            "batch": self.batches,
            "threads": self.threads,
            "instances": self.instances,
            "new_tokens": self.new_tokens,
        }


@dataclass(frozen=True)
class PreparedModel:
    """A model in one variant on one backend: ready to run, or with the reason why it is not."""

    origin: Origin
    backend: Backend
    variant: str
    ready: tuple[Bundle, Launcher] | ToolkitError
    tuned: TunedSettings | None = None

    @property
    def is_cascade(self) -> bool:
        return isinstance(self.ready, tuple) and self.ready[0].info.cascade is not None


def plan_sweep(
    origins: Sequence[Origin], sweep: Sweep, recipes: Recipes, executor: Executor
) -> tuple[list[PreparedModel], Sweep]:
    """Make each variant and backend ready, and fill in the defaults that depend on the models."""
    variants, asked = variants_named(sweep.variants), executor.backends
    for origin in origins:
        check_conversion(origin, recipes[None], [backend.name for backend in asked])
    pairs = [
        (origin, own) for origin in origins for own in asked or origin.backends_to_compare(variants)
    ]
    are_estimators = all(map(_is_untuned_estimator, origins))
    if are_estimators:
        batches = _ESTIMATOR_BATCHES if list(sweep.batches) == [None] else sweep.batches
        sweep = replace(sweep, batches=batches, duration=sweep.duration or _ESTIMATOR_SECONDS)
    variant_count = len(variants) or (1 if are_estimators else 2)
    if not 0 < len(pairs) * variant_count * math.prod(map(len, sweep.sizes().values())) <= MAX_ROWS:
        raise InputError(f"A bench has from 1 to {MAX_ROWS} rows.", "Change the lists.")
    models = [own for pair in pairs for own in _prepare(*pair, variants, recipes, executor)]
    if not asked and len(pairs) > len(origins):
        # Among the default backends, each is listed only with the variants that it can run.
        models = [own for own in models if not own.origin.refusal(own.backend, own.variant)]
    return models, sweep


def _is_untuned_estimator(origin: Origin) -> bool:
    return not origin.has_variants and not (origin.info and origin.info.tuning)


def _prepare(
    origin: Origin,
    backend: Backend,
    variants: Sequence[str],
    recipes: Recipes,
    executor: Executor,
) -> Iterator[PreparedModel]:
    """Yield the variants that were asked for. By default, yield the model's own, and int8."""
    # A model that cannot be read fails the command. A backend's trouble fails only its own rows.
    info = origin.bundle(origin.native).info if origin.native or backend.format == "onnx" else None
    own = info.variant if info else "float"
    wanted = list(variants or [own, *origin.supplied])
    is_final = not origin.has_variants or bool(info and info.tuning)
    adds_int8 = own == "float" and not is_final and "int8" in backend.variants
    extra = ["int8"] if adds_int8 and not variants and "int8" not in wanted else []
    prepared = partial(PreparedModel, origin, backend)
    for variant in [*wanted, *extra]:
        try:
            bundle = prepare_for(origin, recipes[variant], backend)
            launcher = executor.launcher(backend)
            yield prepared(
                variant, (bundle, launcher), tuned_settings(bundle.info, launcher.machine)
            )
        except ToolkitError as error:
            lacks_data = recipes[variant].calibration is None
            if variant in extra and lacks_data and isinstance(error, InputError):
                progress.note(f"{variant} is left out. {error}")
            else:
                yield prepared(variant, error)


def plan_row(
    model: PreparedModel,
    machine: Machine,
    length: int | None,
    batch: int | None,
    threads: int | None,
    instances: Instances | None,
    new_tokens: int | None = None,
) -> tuple[BenchRow, Candidate | ToolkitError]:
    """Return the row for one combination, with what to time or the reason why nothing can be."""
    if tuned := model.tuned:
        batch = batch or tuned.batch
        if threads is None and instances is None:
            threads, instances = tuned.threads, tuned.instances
    instances = instances or 1
    row = BenchRow(
        model=model.origin.name,
        backend=model.backend.name,
        variant=model.variant,
        batch=batch or 1,
        seq_len=length,
        new_tokens=new_tokens,
        features=model.origin.features,
        threads=threads,
        instances=instances if isinstance(instances, int) else None,
    )
    try:
        layout = plan_layout(machine, threads, instances)
        row = replace(row, threads=layout.threads, instances=layout.instances, cpus=layout.cpus)
        if isinstance(model.ready, ToolkitError):
            return row, model.ready
        bundle, launcher = model.ready
        length, batch = choose_length(bundle, length), _choose_batch(bundle, batch)
        new_tokens = _choose_new_tokens(bundle, new_tokens)
    except InputError as error:
        return row, error
    if layout.note and machine.core_groups:
        progress.note(layout.note)
    row = replace(
        row,
        batch=batch,
        seq_len=length,
        new_tokens=new_tokens,
        build=dict(launcher.versions),
        image=launcher.image_id,
        bundle_checksum=bundle.checksum,
        accuracy=accuracy_of(bundle),
    )
    label = f"{model.backend.name} {model.variant}"
    return row, Candidate(
        label, bundle, model.backend, launcher, layout, batch, length, None, new_tokens
    )


def _choose_batch(bundle: Bundle, asked: int | None) -> int:
    info = bundle.info
    if asked and info.fixed_batch not in (None, asked):
        raise InputError(
            f"{info.name} takes only a batch of {info.fixed_batch}: {info.main_input}.",
            "Leave out --batch, or export it with a free batch size.",
        )
    return asked or info.fixed_batch or 1


def _choose_new_tokens(bundle: Bundle, asked: int | None) -> int | None:
    if bundle.info.generation and bundle.info.text:
        return asked or TIMED_NEW_TOKENS
    if asked:
        raise InputError(f"{bundle.info.name} answers no prompts.", "Leave out --new-tokens.")
    return None


def choose_length(bundle: Bundle, asked: int | None) -> int | None:
    """Return the number of tokens to time a model on, or None if it takes no tokens."""
    info = bundle.info
    tokens = next(filter(is_token_input, info.inputs), None)
    if tokens is None or not task_type_of(info).processor_type.takes_sequences:
        if asked:
            raise InputError(f"{info.name} takes no tokens.", "Leave out --seq-len.")
        return None
    limit = info.max_length or math.inf
    if asked and asked > limit:
        raise InputError(f"{info.name} takes at most {limit} tokens.", "Lower --seq-len.")
    return asked or tokens.size(1) or int(min(DEFAULT_LENGTH, limit))
