"""A fitted scikit-learn estimator: loading it, what it takes, and what it gives."""

import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.bundle import BOOSTER_FILES, TableSettings
from toolkit.errors import InputError

# These predict the class with the highest probability, so one call gives both outputs.
_PREDICT_THE_LIKELIEST = (
    *("Forest", "Tree", "KNeighbors", "Logistic", "Boost", "NB", "MLP", "Discriminant"),
    "Calibrated",
)
# These give their members the table as it came, so a member may be a Pipeline that reads texts.
_PASS_ON_THE_TABLE = ("Voting", "Stacking", "Calibrated", "OneVsRest", "MultiOutput")
# A HashingVectorizer takes any word, and remembers none.
_ANY_WORDS = ("a", "and", "bad", "film", "good", "is", "not", "one", "the", "very")
_PLAIN_TYPES = ("numpy.dtype", "builtins.slice", "builtins.object")
_NO_MODEL_PARTS = ("sklearn.datasets", "sklearn.externals", "sklearn.utils._testing")


def load_estimator(path: Path) -> Any:
    """Load the model file of a Bundle, ready to predict."""
    if library := next((k for k, name in BOOSTER_FILES.items() if name == path.name), None):
        from toolkit.backends.formats.boosters import read_boosted_model

        return read_boosted_model(path, library)
    return adapted(load_saved(path))


def load_saved(path: Path, *, trusted: bool = False) -> Any:
    """Load a pickled or .skops estimator as it was saved."""
    from sklearn.exceptions import InconsistentVersionWarning

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InconsistentVersionWarning)
        if path.suffix.lower() == ".skops":
            import skops.io

            if (foreign := foreign_types(path)) and not trusted:
                raise InputError(
                    f"{path} names {', '.join(foreign[:3])}, which could run any code.",
                    "Add --trust-pickle if you trust where it came from.",
                )
            estimator = skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path))
        else:
            import joblib

            estimator = _unpickle(joblib.load, path)
    old: Any = next((w.message for w in caught if w.category is InconsistentVersionWarning), None)
    if old:
        progress.warn(
            f"The estimator was saved by scikit-learn {old.original_sklearn_version}, and is read "
            f"by {old.current_sklearn_version}. To use your own, install toolkit's extra [sklearn]."
        )
    return estimator


def _unpickle(load: Callable[[Path], Any], path: Path) -> Any:
    try:
        return load(path)
    except (ModuleNotFoundError, AttributeError) as error:
        raise InputError(
            f"{path.name} needs code that is not here: {error}.",
            "Install toolkit's extra [sklearn] beside that code, and put its module on PYTHONPATH; "
            "or pass the estimator itself to toolkit's Python functions.",
        ) from error


def foreign_types(path: Path) -> list[str]:
    """List the types in a .skops file beyond skops' safe list and scikit-learn's own classes."""
    import skops.io

    def is_own(name: str) -> bool:
        if not name.startswith("sklearn.") or name.startswith(_NO_MODEL_PARTS):
            return name in _PLAIN_TYPES
        found = pkgutil.resolve_name(name)
        return isinstance(found, type) and found.__module__.startswith("sklearn.")

    return [name for name in skops.io.get_untrusted_types(file=path) if not is_own(name)]


def is_from_sklearn(estimator: Any) -> bool:
    """Say whether its class is scikit-learn's own. A subclass may behave differently."""
    return type(estimator).__module__.startswith("sklearn.")


def _boosting_library(estimator: Any) -> str | None:
    """Name the library if the class is its own. A subclass may behave differently."""
    library = type(estimator).__module__.partition(".")[0]
    return library if library in BOOSTER_FILES and hasattr(estimator, "predict") else None


def is_adapted_booster(estimator: Any) -> bool:
    return type(estimator).__module__ == "toolkit.backends.formats.boosters"


def is_booster(estimator: Any) -> bool:
    """Say whether it is an XGBoost, LightGBM or CatBoost model."""
    return is_adapted_booster(estimator) or _boosting_library(estimator) is not None


def adapted(estimator: Any) -> Any:
    """Return the estimator with a BoostedModel for each booster that its table can reach."""
    if library := _boosting_library(estimator):
        from toolkit.backends.formats.boosters import as_boosted_model

        return as_boosted_model(estimator, library)
    inner = unwrapped(estimator)
    if is_booster(last_step(inner)):
        if not hasattr(inner, "steps"):
            return adapted(inner) if inner is not estimator else inner
        *others, (name, last) = inner.steps
        (inner := copy(inner)).steps = [*others, (name, adapted(last))]
        return inner
    if type(inner).__name__.startswith(("Voting", "Stacking", "MultiOutput")):
        members = members_of(inner)
        if any(is_booster(last_step(own)) for own in members):
            (inner := copy(inner)).estimators_ = list(map(adapted, members))
            if named := getattr(inner, "named_estimators_", None):
                fitted = iter(inner.estimators_)
                inner.named_estimators_ = {
                    name: own if own == "drop" else next(fitted) for name, own in named.items()
                }
            return inner
    return estimator


def booster_categories(estimator: Any, width: int) -> dict[int, tuple[Any, Sequence[Any]]]:
    """Find the table's columns that reach a booster as categories: the booster, and some values."""
    readers = list(first_readers(estimator, range(width)))
    pairs = [(step, dict(enumerate(own))) for step, own in readers if is_adapted_booster(step)]
    if not pairs and is_adapted_booster(last := last_step(estimator)):
        # The columns that the earlier steps only pass on are recognized by their names.
        names = getattr(estimator, "feature_names_in_", [f"x{at}" for at in range(width)])
        unchanged = {
            underscored(names[at]): at
            for step, own in readers
            if step == "passthrough" or type(step).__name__ == "FunctionTransformer"
            for at in own
        }
        try:
            given = estimator[:-1].get_feature_names_out()
        except (AttributeError, ValueError):
            given = getattr(last, "feature_names_in_", ())
        places = (
            unchanged.get(name, unchanged.get(name.partition("__")[2]))
            for name in map(underscored, given)
        )
        pairs = [(last, {at: own for at, own in enumerate(places) if own is not None})]
    return {
        columns[at]: (step, known)
        for step, columns in pairs
        for at, known in (dict.fromkeys(step.text_columns, _ANY_WORDS) | step.categories).items()
        if at in columns and known
    }


def underscored(name: str) -> str:
    """Spell a column's name as LightGBM saves it."""
    return name.replace(" ", "_")


def unwrapped(estimator: Any) -> Any:
    """Return the best estimator of a search, or the estimator inside a frozen one."""
    while hasattr(estimator, "best_estimator_") or type(estimator).__name__ == "FrozenEstimator":
        estimator = getattr(estimator, "best_estimator_", None) or estimator.estimator
    return estimator


def last_step(estimator: Any) -> Any:
    while hasattr(estimator := unwrapped(estimator), "steps"):
        estimator = estimator.steps[-1][1]
    return estimator


def members_of(estimator: Any) -> list[Any]:
    """List the fitted estimators that a meta-estimator or an ensemble combines."""
    if hasattr(estimator, "calibrated_classifiers_"):
        return [own.estimator for own in estimator.calibrated_classifiers_]
    members = getattr(estimator, "estimators_", [])
    return list(members.flat if isinstance(members, np.ndarray) else members)


def is_vectorizer(step: Any) -> bool:
    return hasattr(step, "build_analyzer")


def first_readers(estimator: Any, columns: Sequence[int]) -> Iterator[tuple[Any, Sequence[int]]]:
    """Yield each step that sees some of the table's own columns, with their positions."""
    estimator = unwrapped(estimator)
    if hasattr(estimator, "steps"):
        for _, step in estimator.steps:
            yield from first_readers(step, columns)
            if not (step is None or step == "passthrough" or hasattr(step, "statistics_")):
                return
    elif hasattr(estimator, "transformers_"):
        for name, step, _ in estimator.transformers_:
            own = [columns[at] for at in estimator._transformer_to_input_indices[name]]
            yield from first_readers(step, own) if own else ()
    elif hasattr(estimator, "transformer_list"):
        for _, step in estimator.transformer_list:
            yield from first_readers(step, columns)
    elif type(estimator).__name__.startswith(_PASS_ON_THE_TABLE):
        members = list(map(unwrapped, members_of(estimator)))
        pipelines = [member for member in members if hasattr(member, "steps")]
        pipelines += filter(is_adapted_booster, members)
        for member in pipelines:
            yield from first_readers(member, columns)
        if len(pipelines) < len(members) or getattr(estimator, "passthrough", False):
            yield estimator, columns
    else:
        yield estimator, columns


def without_missing(categories: Iterable[Any]) -> list[Any]:
    """Leave out None and NaN, which an encoder lists among its categories."""
    return [value for value in categories if value is not None and value == value]


def known_texts(step: Any, at: int) -> list[str]:
    """List the words that a step expects in its column `at`, or none if that holds numbers."""
    if is_vectorizer(step):
        return sorted(getattr(step, "vocabulary_", _ANY_WORDS))
    known = step.categories_[at] if hasattr(step, "categories_") else ()
    known = step.statistics_[at : at + 1] if hasattr(step, "statistics_") else known
    return [str(value) for value in known if isinstance(value, str)]


def _missing_text(step: Any, at: int) -> object:
    """Return what marked a missing text in the step's column `at` when it was fitted."""
    if is_vectorizer(step):
        return ""
    known = step.categories_[at] if hasattr(step, "categories_") else ()
    known = [step.missing_values] if hasattr(step, "statistics_") else known
    # Categories are sorted, with None and then NaN last.
    return next((own for own in known[::-1] if own in ("", None) or own != own), np.nan)


def recipe_of(estimator: Any) -> TableSettings:
    """Work out which columns a fitted estimator takes, and which classes it predicts."""
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    kind = type(estimator).__name__
    if not hasattr(estimator, "get_params") or not (
        hasattr(estimator, "predict") or hasattr(estimator, "transform")
    ):
        raise InputError(
            f"A {kind} is not a scikit-learn estimator that can predict or transform.",
            "Give a fitted estimator or Pipeline.",
        )
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        raise InputError(f"The {kind} is not fitted.", "Call its fit method first.") from None
    width = getattr(estimator, "n_features_in_", 1 if takes_bare_texts(estimator) else None)
    if width is None:
        raise InputError(
            f"The {kind} does not say how many columns it takes.",
            "Have its first step set n_features_in_ when it is fitted.",
        )
    readers = list(first_readers(estimator, range(width)))
    texts = {c for step, own in readers for at, c in enumerate(own) if known_texts(step, at)}
    categories = booster_categories(estimator, width)
    texts |= {at for at, (_, known) in categories.items() if isinstance(known[0], str)}
    # A column that no step reads may hold anything, as an id or a name does.
    unread = {c for step, own in readers if step == "drop" for c in own}
    unread -= {c for step, own in readers if step != "drop" for c in own}
    markers: dict[int, object] = {}
    for step, own in readers:
        for at, column in enumerate(own):
            if column in texts and (known_texts(step, at) or hasattr(step, "statistics_")):
                markers.setdefault(column, _missing_text(step, at))
    names = getattr(estimator, "feature_names_in_", None)
    return TableSettings(
        width=width,
        names=None if names is None else tuple(map(str, names)),
        text_columns=tuple(sorted(texts)),
        empty_text_columns=tuple(sorted(at for at, marker in markers.items() if marker == "")),
        none_columns=tuple(sorted(at for at, marker in markers.items() if marker is None)),
        has_vectorizer=any(is_vectorizer(step) for step, _ in readers),
        unread_columns=tuple(sorted(unread)),
        classes=tuple(as_labels(classes_of(estimator)).tolist()),
    )


def takes_bare_texts(estimator: Any) -> bool:
    """Say whether the estimator takes a list of texts instead of a table."""
    if hasattr(estimator, "n_features_in_"):
        return False
    return is_vectorizer(next(first_readers(estimator, [0]))[0])


def classes_of(estimator: Any) -> NDArray[Any]:
    """Return the labels that the estimator can predict, or none if it predicts values."""
    last = last_step(estimator)
    kind = last.__sklearn_tags__().estimator_type if hasattr(last, "__sklearn_tags__") else None
    if not hasattr(last, "predict") or _is_multilabel(last):
        return np.zeros(0, int)
    if kind == "outlier_detector":
        return np.array([-1, 1])
    if hasattr(last, "classes_"):
        return last.classes_ if isinstance(last.classes_, np.ndarray) else np.zeros(0, int)
    return np.arange(len(getattr(last, "cluster_centers_", getattr(last, "means_", ()))))


def _is_multilabel(step: Any) -> bool:
    return type(step).__name__ == "OneVsRestClassifier" and step.multilabel_


def as_labels(values: NDArray[Any]) -> NDArray[Any]:
    """Convert labels to integers if they are all whole numbers, and otherwise to texts."""
    if values.dtype.kind in "biu" or (values.dtype.kind == "f" and not (values % 1).any()):
        return values.astype(np.int64, copy=False)
    return values.astype(str, copy=False)


def dense(values: Any) -> NDArray[Any]:
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values)


def outputs_of(estimator: Any) -> Callable[[Any], dict[str, NDArray[Any]]]:
    """Return a function that gives a classifier's `label` and `probabilities`, or else `values`."""
    classes = as_labels(classes_of(estimator))

    def values(data: Any) -> dict[str, NDArray[Any]]:
        found = dense(call(data))
        return {"values": found.astype(np.float64, copy=False).reshape(len(found), -1)}

    def label(data: Any) -> dict[str, NDArray[Any]]:
        return {"label": np.asarray(estimator.predict(data)).astype(classes.dtype)}

    def with_probabilities(data: Any) -> dict[str, NDArray[Any]]:
        probabilities = estimator.predict_proba(data).astype(np.float64, copy=False)
        best = {"label": classes[probabilities.argmax(1)]} if is_likeliest else label(data)
        return {**best, "probabilities": probabilities}

    call = getattr(estimator, "predict", None) or estimator.transform
    last = last_step(estimator)
    is_likeliest = is_from_sklearn(last) and any(
        word in type(last).__name__ for word in _PREDICT_THE_LIKELIEST
    )
    is_likeliest |= is_adapted_booster(last) and not last.class_weights
    if not len(classes):
        return values
    return with_probabilities if hasattr(estimator, "predict_proba") else label


def as_table(recipe: TableSettings, inputs: Tensors, estimator: Any) -> Any:
    """Convert tensors to the form that the estimator was fitted on. An empty text is missing."""
    if not (recipe.text_columns or recipe.unread_columns):
        table = inputs["X"]
    elif takes_bare_texts(estimator):
        return inputs["texts"][:, 0].tolist()
    else:
        table = np.zeros((len(next(iter(inputs.values()))), recipe.width), object)
        if recipe.number_columns:
            table[:, recipe.number_columns] = inputs["X"]
        if recipe.text_columns:
            markers = np.full(recipe.width, np.nan, object)
            markers[list(recipe.empty_text_columns)], markers[list(recipe.none_columns)] = "", None
            texts, columns = inputs["texts"].astype(object), list(recipe.text_columns)
            table[:, columns] = np.where(texts == "", markers[columns], texts)
    if recipe.names is None or is_adapted_booster(estimator):
        return table
    import pandas

    frame = pandas.DataFrame(table, columns=recipe.names, dtype=table.dtype, copy=False)
    if table.dtype != object:
        return frame
    return frame.astype({recipe.names[at]: np.float64 for at in recipe.number_columns})
