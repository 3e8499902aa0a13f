"""Choosing a baseline, and running it and the models on the examples in workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit.agreement.comparison import kinds_for, with_kinds_given_for
from toolkit.agreement.recording import Kinds, Recording, record
from toolkit.backends import Backend, default_backend
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.deploy.executors import Executor
from toolkit.errors import InputError
from toolkit.hardware import default_threads
from toolkit.models.origin import Origin
from toolkit.models.tuned import tuned_settings
from toolkit.tasks import task_of

_MAX_FOLDERS = 16


@dataclass(frozen=True)
class Run:
    """One Bundle on one backend."""

    bundle: Bundle
    backend: Backend

    @property
    def key(self) -> tuple[str, str]:
        """Equal for two runs that would give the same answers."""
        return self.bundle.checksum, self.backend.name


def choose_baseline(
    runs: Sequence[Run], origin: Origin, named: Origin | None, *, in_image: bool
) -> Run | None:
    """Return the baseline that the user `named`, or else the model's float form if it has one."""
    first, source = runs[0].backend, named or origin
    is_conversion = all(run.bundle.info.variant == "float" for run in runs) and not in_image
    if source.native not in (None, "onnx") and not source.info and is_conversion:
        # A conversion is compared with the framework that it came from.
        native = (run.backend for run in runs if run.backend.format == source.native)
        backend = next(native, default_backend(str(source.native)))
    else:
        fits = named is None or (first.format == named.format and not named.refusal(first, None))
        backend = first if fits else source.backend(None, [])
    chosen = Run(source.bundle(backend.format), backend)
    if named:
        _check_comparable(chosen.bundle, runs[0].bundle)
    elif chosen.bundle.info.variant != "float":
        return None
    # A model is no baseline for itself.
    return chosen if any(run.key != chosen.key for run in runs) else None


def _check_comparable(baseline: Bundle, bundle: Bundle) -> None:
    hint = "Give --baseline the model that this one was made from."
    if task_of(baseline).answer_space() != task_of(bundle).answer_space():
        raise InputError(
            f"The baseline {baseline.info.name} and {bundle.info.name} do not have the same task "
            "and classes.",
            hint,
        )
    theirs, ours = ([name.casefold() for name in b.labels() or ()] for b in (baseline, bundle))
    if theirs != ours and sorted(theirs) == sorted(ours):
        raise InputError(
            f"The baseline {baseline.info.name} has the same classes in another order.", hint
        )


def record_runs(
    runs: Sequence[Run], baseline: Run | None, executor: Executor, examples: Examples
) -> dict[tuple[str, str], Recording]:
    """Record each run once, by its key. The baseline is first, as it decides the outputs' kinds."""
    recordings = {}
    if baseline:
        bundle = with_kinds_given_for(baseline.bundle, runs[0].bundle.info)
        recordings[baseline.key] = _record(Run(bundle, baseline.backend), executor, examples, None)
    for run in runs:
        if run.key not in recordings:
            kinds: Kinds = ()
            if baseline:
                found = recordings[baseline.key].kinds
                kinds = kinds_for(run.bundle.info, baseline.bundle.info, found)
            recordings[run.key] = _record(run, executor, examples, kinds)
    return recordings


def _record(run: Run, executor: Executor, examples: Examples, kinds: Kinds | None) -> Recording:
    bundle, launcher = run.bundle, executor.launcher(run.backend)
    tuned = tuned_settings(bundle.info, launcher.machine)
    threads = tuned.threads_alone(launcher.machine) if tuned else default_threads(launcher.machine)
    task, files = task_of(bundle), []

    def resolve_and_collect(path: Path) -> Path:
        files.append(path.resolve())
        return files[-1]

    examples = task.processor.with_paths(examples, resolve_and_collect)
    with launcher.start(threads, [bundle.path, *_enclosing_folders(files)]) as worker:
        bundle, examples = (
            bundle.at(worker.inside(bundle.path)),
            task.processor.with_paths(examples, worker.inside),
        )
        return worker.send(record, bundle, run.backend.name, threads, examples, kinds).result()


def _enclosing_folders(files: Sequence[Path]) -> list[Path]:
    """Find a few folders that hold all the files, as a thousand would be too many mounts."""
    folders = {file.parent for file in files}
    while len(folders) > _MAX_FOLDERS:
        depth = max(len(folder.parts) for folder in folders)
        folders = {folder.parent if len(folder.parts) == depth else folder for folder in folders}
    return sorted(folders)
