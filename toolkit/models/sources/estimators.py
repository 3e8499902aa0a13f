"""Bundles of the zoo's estimators and of estimator objects, and checks of a conversion on data.

Every command that takes a model imports this module, so each function imports its jobs itself.
"""

import tempfile
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from toolkit.backends import BACKENDS
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.formats.estimators import adapted, is_booster
from toolkit.builds import environments
from toolkit.bundle import MODEL_FILES, Bundle, Source
from toolkit.data import Examples
from toolkit.errors import InputError
from toolkit.execution.ready import run_job
from toolkit.files import has_passed, record_pass
from toolkit.models.conversions import CONVERSION_VERSION, converted
from toolkit.models.sources.boosters import format_of_content
from toolkit.models.sources.manifests import Entry
from toolkit.models.sources.model_files import ModelFile
from toolkit.models.sources.own_models import imported_estimator
from toolkit.models.store import stored, stored_by_content
from toolkit.tasks import task_of

DEFAULT_FEATURES, MAX_FEATURES = 10, 10_000
# A conversion is checked on at most this many of the user's rows.
CHECKED_ROWS = 5000

_SKLEARN = BACKENDS["sklearn"]


@runtime_checkable
class Estimator(Protocol):
    def get_params(self, deep: bool = True) -> dict[str, Any]: ...


def fitted(entry: Entry, features: int) -> Bundle:
    """Return a zoo entry's estimator, fitted to synthetic rows with this many features."""
    from toolkit.convert.sklearn import jobs

    if not (isinstance(features, int) and 1 <= features <= MAX_FEATURES):
        raise InputError(f"--features cannot be {features!r}.", f"Give 1 to {MAX_FEATURES:,}.")
    source = Source(name=f"{entry.estimator} on seeded rows", license=entry.license)
    job = entry.name, source, str(entry.estimator), entry.parameters, (entry.rows, features)

    def make(folder: Path) -> Bundle:
        title = f"Fitting {entry.name} to {features} features"
        return run_job(title, _SKLEARN, jobs.fit_estimator, folder, *job)

    key = ["fit", CONVERSION_VERSION, _SKLEARN.build.packages, entry.name, *job[2:]]
    return stored(f"{entry.name} {features}", key, make)


def _can_convert_here(model_format: str) -> bool:
    """Whether this process has the format's build, and so can use the caller's converters."""
    return environments.running(BACKENDS[model_format].build) is not None


def is_model_object(given: object) -> bool:
    return not isinstance(given, type) and (isinstance(given, Estimator) or is_booster(given))


def from_object(estimator: Any) -> Bundle:
    """Return a Bundle of a fitted estimator, in its own library's format."""
    from toolkit.convert.sklearn import jobs

    name = type(estimator).__name__
    with blaming_the_model(f"read the {name}"):
        content = jobs.pickled(estimator)
        if not _can_convert_here(model_format := format_of_content(content)):
            with tempfile.TemporaryDirectory() as scratch:
                (file := Path(scratch, f"{name}.joblib")).write_bytes(content)
                return imported_estimator(ModelFile(file, "sklearn"), True)

        def make(folder: Path) -> Bundle:
            (model := folder / MODEL_FILES["sklearn"]).write_bytes(content)
            return jobs.bundle_of(adapted(estimator), model, name, Source(name=name), model_format)

        return stored_by_content(name, make)


def object_in(estimator: Estimator, native: Bundle, wanted: str) -> Bundle:
    """Return an estimator's Bundle in the format `wanted`. `native` is from `from_object`."""
    from toolkit.convert.sklearn import jobs

    if wanted != "onnx" or not _can_convert_here(native.info.format):
        return converted(native, wanted)
    label = f"{native.info.name} onnx"
    return stored_by_content(
        label, lambda folder: jobs.onnx_bundle_of(adapted(estimator), native, folder)
    )


def difference_on(
    estimator: Estimator | None, native: Bundle, conversion: Bundle, rows: Examples
) -> str | None:
    """Describe how a conversion differs from scikit-learn on a sample of `rows`, if it does."""
    from toolkit.convert.sklearn import jobs

    rows = rows.sample(CHECKED_ROWS)
    # A value that the estimator refuses is reported here, before a worker is started.
    inputs = task_of(native).processor.batch(rows)
    digests = {name: sha256(array.tobytes()).hexdigest() for name, array in inputs.items()}
    check = ["conversion", native.checksum, conversion.checksum, len(rows), digests]
    if has_passed(check):
        return None
    if estimator is not None and _can_convert_here(native.info.format):
        found = jobs.difference_in(adapted(estimator), native, conversion, rows)
    else:
        title = f"Checking the conversion on {rows.source.name}"
        found = run_job(
            title, BACKENDS[native.info.format], jobs.find_difference, native, conversion, rows
        )
    if found is None:
        record_pass(check)
    return found


def step_at_fault(estimator: Estimator | None, native: Bundle, rows: Examples) -> str | None:
    """Say which step of a pipeline is converted wrongly, if one can be found on these rows."""
    from toolkit.convert.sklearn import jobs

    if estimator is not None and _can_convert_here(native.info.format):
        return jobs.fault_in(adapted(estimator), native, rows)
    return run_job(
        "Looking for the step at fault", BACKENDS[native.info.format], jobs.find_fault, native, rows
    )
