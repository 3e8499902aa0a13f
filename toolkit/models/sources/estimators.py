"""Estimators that are in no file, and the checks of any estimator's conversion on given rows."""

import tempfile
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from toolkit.backends import BACKENDS
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.builds import environments
from toolkit.bundle import MODEL_FILES, Bundle, Source
from toolkit.convert.sklearn import jobs
from toolkit.data import Examples
from toolkit.errors import InputError
from toolkit.execution.ready import run_job
from toolkit.files import has_passed, record_pass
from toolkit.models.conversions import CONVERSION_VERSION, converted
from toolkit.models.sources.manifests import Entry
from toolkit.models.sources.own_models import imported_estimator
from toolkit.models.store import stored, stored_by_content
from toolkit.tasks import task_of

DEFAULT_FEATURES, MAX_FEATURES = 10, 10_000
# A conversion is checked on at most so many of the user's rows.
CHECKED_ROWS = 5000

_SKLEARN = BACKENDS["sklearn"]


@runtime_checkable
class Estimator(Protocol):
    def get_params(self, deep: bool = True) -> dict[str, Any]: ...


def fitted(entry: Entry, features: int) -> Bundle:
    if not (isinstance(features, int) and 1 <= features <= MAX_FEATURES):
        raise InputError(f"--features cannot be {features!r}.", f"Give 1 to {MAX_FEATURES:,}.")
    source = Source(name=f"{entry.estimator} on seeded rows", license=entry.license)
    job = entry.name, source, str(entry.estimator), entry.parameters, (entry.rows, features)

    def make(folder: Path) -> Bundle:
        title = f"Fitting {entry.name} to {features} features"
        return run_job(title, _SKLEARN, jobs.fit_estimator, folder, *job)

    recipe = ["fit", CONVERSION_VERSION, _SKLEARN.build.packages, entry.name, *job[2:]]
    return stored(f"{entry.name} {features}", recipe, make)


def _converts_here() -> bool:
    """In the caller's process, its own registered converters count."""
    return environments.running(_SKLEARN.build) is not None


def from_object(estimator: Estimator) -> Bundle:
    name = type(estimator).__name__
    with blaming_the_model(f"read the {name}"):
        content = jobs.pickled(estimator)
        if not _converts_here():
            with tempfile.TemporaryDirectory() as scratch:
                (file := Path(scratch, f"{name}.joblib")).write_bytes(content)
                return imported_estimator(file, True)

        def make(folder: Path) -> Bundle:
            (model := folder / MODEL_FILES["sklearn"]).write_bytes(content)
            return jobs.bundle_of(estimator, model, name, Source(name=name))

        return stored_by_content(name, make)


def object_in(estimator: Estimator, native: Bundle, wanted: str) -> Bundle:
    if wanted != "onnx" or not _converts_here():
        return converted(native, wanted)
    label = f"{native.info.name} onnx"
    return stored_by_content(label, lambda folder: jobs.onnx_bundle_of(estimator, native, folder))


def difference_on(
    estimator: Estimator | None, native: Bundle, conversion: Bundle, rows: Examples
) -> str | None:
    """A sentence on how the conversion differs from scikit-learn on a sample of `rows`, if so."""
    rows = rows.sample(CHECKED_ROWS)
    # A cell that the estimator refuses is reported here, without the wait for a worker.
    inputs = task_of(native).processor.batch(rows)
    digests = {name: sha256(own.tobytes()).hexdigest() for name, own in inputs.items()}
    check = ["conversion", native.checksum, conversion.checksum, len(rows), digests]
    if has_passed(check):
        return None
    if estimator is not None and _converts_here():
        found = jobs.difference_in(estimator, native, conversion, rows)
    else:
        title = f"Checking the conversion on {rows.source.name}"
        found = run_job(title, _SKLEARN, jobs.find_difference, native, conversion, rows)
    if found is None:
        record_pass(check)
    return found


def step_at_fault(estimator: Estimator | None, native: Bundle, rows: Examples) -> str | None:
    if estimator is not None and _converts_here():
        return jobs.fault_in(estimator, native, rows)
    return run_job("Looking for the step at fault", _SKLEARN, jobs.find_fault, native, rows)
