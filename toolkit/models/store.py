"""The store: Bundles under TOOLKIT_HOME, each keyed by the content that it was made from."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from pydantic import ValidationError

from toolkit import progress
from toolkit.bundle import Accuracy, Bundle, open_bundle, write_info
from toolkit.errors import InputError
from toolkit.files import (
    finding,
    home,
    locked,
    mark_used,
    record_pass,
    remove,
    scratch_folder,
    staged,
    value_digest,
    write_atomically,
)
from toolkit.tasks import task_of


def stored(label: str, key: object, make: Callable[[Path], Bundle]) -> Bundle:
    """Return the Bundle that `key` identifies. If it is absent or damaged, `make` fills a folder.

    `label` only makes the folder's name readable.
    """
    name = f"{re.sub(r'[^A-Za-z0-9]+', '-', label).strip('-')[:60]}-{value_digest(key)[:16]}"
    folder = home() / "store" / name
    mark_used(folder)
    with suppress(InputError):
        return open_bundle(folder)
    with locked(name, f"making {label}"):
        with suppress(InputError):
            return open_bundle(folder)
        if folder.exists():
            progress.warn(f"The stored {label} is damaged, so it is being made again.")
        for leftover in folder.parent.glob(f".{name}.*"):
            remove(leftover)
        with staged(folder) as temporary:
            temporary.mkdir()
            made = make(temporary)
            if (info := with_oldest_runtime(made.at(temporary)).info) is not made.info:
                write_info(temporary, info)
    return Bundle(folder, info)


def stored_as_it_is(label: str, bundle: Bundle) -> Bundle:
    """Keep a copy of a Bundle whose description has changed, such as by new evidence."""

    def copy(folder: Path) -> Bundle:
        bundle.copy_files(folder)
        write_info(folder, bundle.info)
        return bundle.at(folder)

    key = [label, bundle.info.model_dump(mode="json")]
    return stored(f"{bundle.info.name} {label}", key, copy)


def with_oldest_runtime(bundle: Bundle) -> Bundle:
    """Return a Bundle that states its opset and its oldest runtime, without changing its folder.

    Those that an earlier release stored do not, nor those that were made outside toolkit's jobs.
    """
    info = bundle.info
    if info.oldest_runtime or not info.onnx_files:
        return bundle
    key = ["oldest runtime", [info.files.get(name) for name in info.onnx_files]]
    if not (known := finding(key)):
        try:
            with making_models():
                from toolkit.graph.requirements import requirement_of
            found = requirement_of(bundle.path / name for name in info.onnx_files)
        except InputError:
            # An image cannot read graphs, and a damaged graph is reported when it is loaded.
            return bundle
        record_pass(key, known := [found.release, found.opset])
    return Bundle(bundle.path, info.needing(*known))


def stored_by_content(label: str, make: Callable[[Path], Bundle]) -> Bundle:
    """Store a Bundle that no key can identify. It is made every time, and kept once."""
    with scratch_folder() as scratch:
        made = make(scratch)

        def keep(folder: Path) -> Bundle:
            made.copy_files(folder)
            write_info(folder, made.info)
            return made.at(folder)

        return stored(label, ["content", made.checksum], keep)


@contextmanager
def making_models() -> Iterator[None]:
    """Wrap an import of the code that makes Bundles, to explain that an image does not have it."""
    try:
        # A job imports onnx only in its worker, so its absence would not show here otherwise.
        if not find_spec("onnx"):
            raise ModuleNotFoundError(name="onnx")
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This environment runs Bundles but cannot make them: it has no {error.name}.",
            "Make the Bundle outside it with `toolkit get model --output DIR`, and give that.",
        ) from error


def record_accuracy(bundle: Bundle, accuracy: Accuracy) -> None:
    """Keep a measurement beside the store, unless one on more samples is there already."""
    known = accuracy_of(bundle)
    if known is None or known.samples <= accuracy.samples:
        with suppress(OSError):
            write_atomically(_evidence_file(bundle), accuracy.model_dump_json())


def accuracy_of(bundle: Bundle) -> Accuracy | None:
    """Return a Bundle's measured accuracy, unless the measurement could not have shown a loss."""
    return next((own for own in _accuracies(bundle) if _covers_outputs(own, bundle)), None)


def has_only_weak_evidence(bundle: Bundle) -> bool:
    return bool(_accuracies(bundle)) and accuracy_of(bundle) is None


def _accuracies(bundle: Bundle) -> list[Accuracy]:
    found = []
    with suppress(OSError, ValidationError):
        found.append(Accuracy.model_validate_json(_evidence_file(bundle).read_bytes()))
    return [*found, *filter(None, [bundle.info.accuracy])]


def _covers_outputs(accuracy: Accuracy, bundle: Bundle) -> bool:
    """Return whether a figure covers every output, by itself or through the task's answers."""
    if accuracy.outputs:
        return True
    task = task_of(bundle)
    decoded = task.decoded_outputs()
    is_best_class_only = accuracy.metric == "agreement" and "scores" in decoded.values()
    return (
        task.labels_judge_outputs
        and not is_best_class_only
        and all(spec.name in decoded for spec in bundle.info.outputs)
    )


def _evidence_file(bundle: Bundle) -> Path:
    return home() / "evidence" / f"{bundle.checksum}.json"
