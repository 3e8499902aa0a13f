"""The jobs that make an estimator's Bundle, convert it to ONNX, and compare the two.

The main process imports this module to name a job, so frameworks are imported inside functions.
"""

import io
import pickle
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import JsonValue

from toolkit import progress
from toolkit.backends import Settings
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import read_cases, record_cases, write_cases
from toolkit.backends.formats.estimators import (
    adapted,
    classes_of,
    foreign_types,
    is_booster,
    last_step,
    load_estimator,
    load_saved,
)
from toolkit.backends.onnxruntime import open_session
from toolkit.backends.sklearn import EstimatorSession
from toolkit.bundle import (
    BOOSTER_FILES,
    LIBRARY_NAMES,
    MODEL_FILES,
    TEXT,
    Bundle,
    BundleInfo,
    Source,
    TensorSpec,
    seal,
    write_labels,
)
from toolkit.convert.importing import specs_found
from toolkit.convert.sklearn.accepted_values import categories_of, needed_columns
from toolkit.convert.sklearn.comparison import USE_SKLEARN, differing_rows
from toolkit.convert.sklearn.edge_cases import CheckRows, with_edge_cases
from toolkit.convert.sklearn.libraries import libraries_of
from toolkit.data import Examples
from toolkit.errors import InputError, Unsupported, first_words, plural, suggest
from toolkit.tasks import task_of
from toolkit.tasks.tabular import TabularClassification, TabularRegression

# Rows are compared in batches of this size, as a vectorizer's are dense and wide in ONNX.
_BATCH = 256
# An estimator that is made only of these packages holds none of the user's own code.
_LIBRARIES = {"sklearn", "numpy", "scipy", "pandas", "toolkit", *BOOSTER_FILES}
_LIBRARIES |= {"builtins", "collections", "functools", "copyreg"}


def import_booster(path: Path, folder: Path, source: Source, library: str) -> Bundle:
    """Make a Bundle in `folder` of a model file of XGBoost, LightGBM or CatBoost."""
    from toolkit.backends.formats.boosters import read_boosted_model

    with blaming_the_model(f"load {path}"):
        booster = read_boosted_model(path, library)
        shutil.copyfile(path, model := folder / BOOSTER_FILES[library])
        return bundle_of(booster, model, Path(source.name).stem, source, library)


def import_estimator(
    path: Path, folder: Path, source: Source, trusted: bool, model_format: str = "sklearn"
) -> Bundle:
    """Make a Bundle in `folder` of a saved estimator."""
    with blaming_the_model(f"load {path}"):
        estimator = load_saved(path, trusted=trusted)
        is_skops = path.suffix.lower() == ".skops"
        is_safe = is_skops and not foreign_types(path)
        model = folder / ("model.skops" if is_safe else MODEL_FILES["sklearn"])
        if is_skops and not is_safe:
            model.write_bytes(pickled(estimator))
        else:
            shutil.copyfile(path, model)
        name, libraries = Path(source.name).stem, libraries_of(estimator, path)
        return bundle_of(adapted(estimator), model, name, source, model_format, libraries)


def fit_estimator(
    folder: Path,
    name: str,
    source: Source,
    kind: str,
    parameters: Mapping[str, JsonValue],
    shape: tuple[int, int],
) -> Bundle:
    """Fit an estimator on seeded rows of this shape, and make a Bundle of it.

    The target is linear, plus one interaction and some noise. A classifier gets its terciles.
    """
    import skops.io
    from sklearn.base import is_classifier
    from sklearn.utils import all_estimators

    kinds = dict(all_estimators())
    if kind not in kinds:
        raise InputError(f"scikit-learn has no {kind}.", suggest(kind, kinds))
    random = np.random.default_rng(0)
    rows = random.standard_normal(shape)
    target = rows @ (1 / np.arange(1, shape[1] + 1)) + 0.3 * rows[:, 0] * rows[:, -1]
    target += 0.1 * random.standard_normal(len(rows))
    with blaming_the_model(f"fit {name}"):
        estimator = kinds[kind](**parameters)
        classes = np.digitize(target, np.quantile(target, [1 / 3, 2 / 3]))
        estimator.fit(rows, classes if is_classifier(estimator) else target)
        skops.io.dump(estimator, model := folder / "model.skops")
        return bundle_of(estimator, model, name, source)


def pickled(estimator: Any) -> bytes:
    """Pickle an estimator, including any lambdas or classes that a script or notebook defines."""
    try:
        import cloudpickle
    except ImportError:
        # The boosting libraries can be installed without scikit-learn, and so without joblib.
        if not find_spec("joblib"):
            return pickle.dumps(estimator)
        from joblib.externals import cloudpickle
    return bytes(cloudpickle.dumps(estimator))


def bundle_of(
    estimator: Any,
    model: Path,
    name: str,
    source: Source,
    model_format: str = "sklearn",
    libraries: dict[str, str] | None = None,
) -> Bundle:
    """Make a Bundle of the folder in which the estimator is saved as `model`."""
    from toolkit.convert.sklearn.synthetic_rows import synthetic_rows

    session, folder = EstimatorSession(estimator), model.parent
    categories = categories_of(estimator, session.recipe)
    recipe = session.recipe.model_copy(
        update={"has_own_code": _has_own_code(estimator), "categories": categories}
    )
    if model_format != "sklearn":
        for note in getattr(last_step(estimator), "notes", ()):
            progress.warn(note)
        place = "alone" if is_booster(estimator) else "inside"
        recipe = recipe.model_copy(update={"boosted_trees": place})
    rows = synthetic_rows(estimator, recipe, session.infer)
    cases = record_cases(session, [{key: own[:1] for key, own in rows.items()}, rows])
    write_cases(folder, cases)
    needed = needed_columns(recipe, rows, session.infer)
    if recipe.classes:
        write_labels(folder, tuple(map(str, classes_of(estimator).tolist())))
    inputs = (
        TensorSpec(
            name=key,
            dtype=TEXT if key == "texts" else own.dtype.name,
            shape=("batch", own.shape[1]),
        )
        for key, own in rows.items()
    )
    info = BundleInfo(
        name=name,
        variant="float",
        format=model_format,
        model_file=model.name,
        source=source,
        task=(TabularClassification if recipe.classes else TabularRegression).name,
        inputs=tuple(inputs),
        outputs=specs_found(cases),
        table=recipe.model_copy(update={"needed_columns": needed}),
        libraries=libraries or libraries_of(estimator),
    )
    return seal(folder, info)


def find_libraries(native: Bundle) -> dict[str, str]:
    """Return the libraries of a Bundle that does not record them."""
    with blaming_the_model(f"load {native.info.name}"):
        return libraries_of(load_estimator(native.model_path), native.model_path)


def _has_own_code(estimator: Any) -> bool:
    modules = set()

    class Watcher(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if not isinstance(part, type) and not hasattr(part, "__code__"):
                return NotImplemented
            module = str(part.__module__).partition(".")[0]
            modules.add(module)
            return NotImplemented if module in _LIBRARIES else (str, ())

    try:
        Watcher(io.BytesIO()).dump(estimator)
    except (pickle.PicklingError, TypeError, AttributeError):
        return True
    return not modules <= _LIBRARIES


def convert_estimator(native: Bundle, folder: Path) -> Bundle:
    """Convert an estimator's Bundle to ONNX, or raise Unsupported if the answers would differ."""
    with blaming_the_model(f"load {native.info.name}"):
        estimator = load_estimator(native.model_path)
    return onnx_bundle_of(estimator, native, folder)


def onnx_bundle_of(estimator: Any, native: Bundle, folder: Path) -> Bundle:
    from toolkit.convert.sklearn.pipelines import to_onnx

    info, converted = native.info, native.converted(folder, "onnx")
    assert info.table
    with _as_unsupported(info.name), warnings.catch_warnings(action="ignore"):
        rows = _check_rows(estimator, native)
        converted.model_path.write_bytes(to_onnx(estimator, info.table, rows).SerializeToString())
        session = open_session(converted.model_path, Settings(1))
        found, wanted = session.infer(rows.tensors), EstimatorSession(estimator).infer(rows.tensors)
    if (differs := differing_rows(found, wanted, allows_ties=True)).any():
        raise Unsupported(
            f"{info.name} cannot be converted to ONNX: its converted form differs on "
            f"{rows.describe(differs)}.",
            USE_SKLEARN,
        )
    # The edge cases join every backend's parity check. The ordinary rows stay last, for timing.
    first, *others = (case.inputs for case in read_cases(native.path))
    is_edge = np.array([kind is not None for kind in rows.kinds])
    edges = [{name: own[is_edge] for name, own in rows.tensors.items()}] if is_edge.any() else []
    write_cases(folder, record_cases(session, [first, *edges, *others]))
    return seal(folder, converted.info)


@contextmanager
def _as_unsupported(name: str) -> Iterator[None]:
    """Raise a failed conversion as Unsupported, since scikit-learn can still run the estimator."""
    try:
        with blaming_the_model(f"convert {name} to ONNX"):
            yield
    except Unsupported:
        raise
    except InputError as error:
        raise Unsupported(error.message, USE_SKLEARN) from error


def _check_rows(estimator: Any, native: Bundle) -> CheckRows:
    assert native.info.table
    ordinary = read_cases(native.path)[-1].inputs
    run = EstimatorSession(estimator).infer
    return with_edge_cases(estimator, native.info.table, ordinary, run)


def find_difference(native: Bundle, conversion: Bundle, rows: Examples) -> str | None:
    """Describe how the conversion differs from scikit-learn on these rows, if it does."""
    with blaming_the_model(f"load {native.info.name}"):
        estimator = load_estimator(native.model_path)
    return difference_in(estimator, native, conversion, rows)


def difference_in(estimator: Any, native: Bundle, conversion: Bundle, rows: Examples) -> str | None:

    name, task, library = native.info.name, task_of(native), LIBRARY_NAMES[native.info.format]
    differing: list[int] = []
    with blaming_the_model(f"run {name}"), warnings.catch_warnings(action="ignore"):
        reference = EstimatorSession(estimator)
        session = open_session(conversion.model_path, Settings(1))
        for start in range(0, len(rows), _BATCH):
            inputs = task.processor.batch(rows.take(range(len(rows))[start : start + _BATCH]))
            wanted = reference.infer(inputs)
            try:
                found = session.infer(inputs)
            except Exception as error:
                return f"The ONNX form of {name} fails on {rows.source}: {first_words(error)}"
            differing += (start + np.flatnonzero(differing_rows(found, wanted))).tolist()
        if not differing:
            return None
        step = fault_in(estimator, native, rows.take(differing[:_BATCH]))
    first = task.processor.display_inputs(rows)[differing[0]]
    return (
        f"The ONNX form of {name} differs from {library} on {len(differing):,} of "
        f"{plural(len(rows), 'row')} checked (the first is {first})"
        + (f", because of the step {step}." if step else ".")
    )


def find_fault(native: Bundle, rows: Examples) -> str | None:
    """Name the step whose converted form is wrong on these rows."""
    return fault_in(load_estimator(native.model_path), native, rows)


def fault_in(estimator: Any, native: Bundle, rows: Examples) -> str | None:
    from toolkit.convert.sklearn.pipelines import step_at_fault

    assert native.info.table
    sample = _check_rows(estimator, native)
    return step_at_fault(
        estimator, native.info.table, sample, task_of(native).processor.batch(rows)
    )
