"""XGBoost, LightGBM and CatBoost models behind one scikit-learn interface.

A model may come from a file, as a library's own Booster, or in one of its scikit-learn wrappers.
The library itself makes every prediction here.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags
from sklearn.utils.metaestimators import available_if

from toolkit.charsets import text_encoding
from toolkit.errors import InputError

_Array = NDArray[Any]
Categories = Sequence[str] | Sequence[float]

# It stands for each character of a category that XGBoost did not save.
LOST = "\N{REPLACEMENT CHARACTER}"
_SAVE_AGAIN = "Copy it again, or save the model again with save_model."


class BoostedModel(BaseEstimator, ABC):  # type: ignore[misc]
    library: str
    rounds_to_float32 = True
    refuses_unseen_categories = False
    # What the user is told once, when the model is imported.
    notes: tuple[str, ...] = ()

    def __init__(self, model: Any, width: int, names: Sequence[str] | None, classes: Any) -> None:
        self.model, self.n_features_in_, self.n_jobs = model, width, -1
        if names:
            self.feature_names_in_ = np.array(names, object)
        if classes is not None:
            self.classes_ = np.asarray(classes)
        # The categories of each column that was a pandas categorical, in the order of their codes.
        self.categories: dict[int, Categories] = {}
        # The columns that take any text.
        self.text_columns: Sequence[int] = ()
        # What the probabilities are multiplied by before the highest is chosen, if anything.
        self.class_weights: list[float] | None = None
        # Whether `predict` says for each of several labels whether it applies.
        self.is_multilabel = False

    @abstractmethod
    def _predict(self, rows: Any) -> _Array:
        """Return the library's values or probabilities. For two classes, one column is enough."""

    def fit(self, *_: object) -> Self:
        """scikit-learn takes only an object with this method for an estimator."""
        raise TypeError("the model cannot be fitted again")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {"n_jobs": self.n_jobs}

    def __repr__(self) -> str:
        return f"<{self.library} model>"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if hasattr(self, "classes_"):
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags

    def predict(self, rows: Any) -> _Array:
        if hasattr(self, "classes_"):
            labels: _Array = self.classes_[
                (self.predict_proba(rows) * (self.class_weights or 1)).argmax(1)
            ]
            return labels
        values = self._predict(self._with_codes(rows))
        return (values > 0.5).astype(float) if self.is_multilabel else values

    @available_if(lambda self: hasattr(self, "classes_"))  # type: ignore[untyped-decorator]
    def predict_proba(self, rows: Any) -> _Array:
        found = self._predict(self._with_codes(rows))
        return np.column_stack([1 - found, found]) if found.ndim == 1 else found

    def _with_codes(self, rows: Any) -> Any:
        if not self.categories:
            return rows
        cells = np.array(rows, object)
        for column, known in self.categories.items():
            codes: dict[Any, int] = {own: code for code, own in enumerate(known)}
            kind = str if has_texts(known) else float
            is_present = ~pandas.isna(cells[:, column])
            cells[is_present, column] = [
                codes[own] if own in codes else self._unseen_code(own, known)
                for own in map(kind, cells[is_present, column])
            ]
            cells[~is_present, column] = np.nan
        return cells.astype(np.float64)

    def _unseen_code(self, category: Any, known: Categories) -> float:
        return np.nan

    @staticmethod
    def has_lost_names(known: Categories) -> bool:
        return any(LOST in str(own) for own in known)


def has_texts(categories: Categories) -> bool:
    return any(isinstance(own, str) for own in categories)


def _categories(values: Sequence[Any]) -> Categories:
    """Return numbers as floats, and anything else as the text that a table has for it."""
    is_numeric = all(type(own) in (int, float) for own in values)
    return list(map(float, values)) if is_numeric else list(map(str, values))


class XGBoostModel(BoostedModel):
    library, refuses_unseen_categories = "XGBoost", True

    def __init__(self, given: Any, *, stops_at_best: bool = False) -> None:
        is_wrapper = hasattr(given, "get_booster")
        booster = (given.get_booster() if is_wrapper else given).copy()
        learner = json.loads(booster.save_config())["learner"]
        sizes, self.objective = learner["learner_model_param"], learner["objective"]["name"]
        self.is_linear = learner["gradient_booster"]["name"] == "gblinear"
        best, rounds = booster.attr("best_iteration"), booster.num_boosted_rounds()
        if best and int(best) + 1 < rounds and not self.is_linear:
            if is_wrapper or stops_at_best:
                booster = booster[: int(best) + 1]
            else:
                self.notes += (
                    f"All {rounds} rounds of the XGBoost model are used, as by Booster.predict, "
                    f"although its best iteration is {best}. To stop there, save "
                    f"booster[:{int(best) + 1}].",
                )
        has_targets, classes = int(sizes.get("num_target", 1)) > 1, None
        if is_wrapper:
            classes = getattr(given, "classes_", None)
        elif self.objective.startswith(("multi:", "binary:logistic", "binary:hinge")):
            classes = range(max(int(sizes["num_class"]), 2))
        width, names = booster.num_features(), booster.feature_names
        super().__init__(booster, width, names, None if has_targets else classes)
        self.is_multilabel = is_wrapper and has_targets and classes is not None
        missing = given.missing if is_wrapper else None
        self.missing, self._threads = np.nan if missing is None else float(missing), 0
        if "c" in (booster.feature_types or ()):
            self.categories = dict(self._stored_categories())

    def _stored_categories(self) -> Iterator[tuple[int, Categories]]:
        import xgboost

        trees = json.loads(self.model.save_raw("json"))["learner"]["gradient_booster"]
        stored = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc")
        if not stored:
            self.notes += (
                "The XGBoost model does not hold the names of its categories, so its categorical "
                "columns take their codes: 0, 1, 2 and so on.",
            )
        # These versions measure a name in characters, and then save only that many bytes.
        counts_characters = xgboost.__version__.startswith(("3.1.", "3.2."))
        for column, own in enumerate(stored or ()):
            if "offsets" not in own:
                yield column, _categories(own["values"])
            elif own["offsets"]:
                data, spans = bytes(byte % 256 for byte in own["values"]), pairwise(own["offsets"])
                if counts_characters:
                    text = data.decode(errors="ignore").ljust(len(data), LOST)
                    yield column, [text[start:end] for start, end in spans]
                else:
                    yield column, [data[start:end].decode() for start, end in spans]

    def _unseen_code(self, category: Any, known: Categories) -> float:
        fitting = [
            code
            for code, name in enumerate(map(str, known))
            if LOST in name
            and len(name) == len(category)
            and category.startswith(name.rstrip(LOST))
        ]
        if len(fitting) != 1:
            cause = (
                "whose name XGBoost did not save whole" if fitting else "that it was not fitted on"
            )
            raise ValueError(f"{category!r} is a category {cause}")
        return fitting.pop()

    def _predict(self, rows: Any) -> _Array:
        import xgboost
        from scipy.special import softmax

        if self._threads != self.n_jobs:
            self.model.set_param("nthread", self.n_jobs)
            self._threads = self.n_jobs
        # This objective predicts only the class.
        is_margin = self.objective == "multi:softmax" and hasattr(self, "classes_")
        if self.is_linear:
            matrix = xgboost.DMatrix(rows, missing=self.missing, nthread=self.n_jobs)
            found = self.model.predict(matrix, output_margin=is_margin, validate_features=False)
        else:
            kind = "margin" if is_margin else "value"
            found = self.model.inplace_predict(
                rows, predict_type=kind, missing=self.missing, validate_features=False
            )
        return np.array(softmax(found, axis=1) if is_margin else found)


class LightGBMModel(BoostedModel):
    library, rounds_to_float32 = "LightGBM", False

    def __init__(self, given: Any) -> None:
        booster = getattr(given, "booster_", given)
        text = booster.model_to_string(num_iteration=1)
        self.header = fields_in(text.partition("\n\n")[0])
        self.objective, *self.options = self.header.get("objective", "custom").split()
        names, classes = booster.feature_name(), None
        if booster is not given and self.objective != "custom":
            classes = getattr(given, "classes_", None)
        elif self.objective in ("binary", "multiclass", "multiclassova"):
            classes = range(max(int(self.header["num_class"]), 2))
        is_named = names != [f"Column_{at}" for at in range(len(names))]
        is_named &= names != list(map(str, range(len(names))))
        super().__init__(booster, len(names), names if is_named else None, classes)
        if stored := booster.pandas_categorical:
            columns = _pandas_columns(self.header["feature_infos"].split(), stored, text)
            self.categories = dict(zip(columns, map(_categories, stored), strict=True))

    def _predict(self, rows: Any) -> _Array:
        return np.asarray(self.model.predict(rows, num_threads=max(self.n_jobs, 0)))


def fields_in(section: str) -> dict[str, str]:
    """Read the `name=value` lines of a part of a LightGBM model."""
    return dict(line.partition("=")[::2] for line in section.split("\n"))


def _pandas_columns(ranges: list[str], stored: list[list[Any]], text: str) -> tuple[int, ...]:
    """Find the columns that LightGBM's lists of categories belong to, which it does not record.

    They are usually its categorical features. But it takes an ordered categorical for a number,
    and a column of plain numbers may have been declared categorical.
    """
    listed = re.search(r"^\[categorical_feature: ([\d,]+)\]", text, re.MULTILINE)
    declared = set(map(int, listed[1].split(","))) if listed else set()
    declared |= {at for at, own in enumerate(ranges) if own != "none" and own[0] != "["}

    def fits(column: int, count: int, leniency: int) -> bool:
        codes = [float(own) for own in ranges[column].strip("[]").split(":") if own != "none"]
        if not all(own % 1 == 0 and -1 <= own < count for own in codes):
            return False
        return column in declared or leniency > (0 if codes == [0, count - 1] else 1)

    def matches(start: int, lists: list[list[Any]], leniency: int) -> Iterator[tuple[int, ...]]:
        if not lists:
            yield ()
            return
        for column in range(start, len(ranges) - len(lists) + 1):
            if fits(column, len(lists[0]), leniency):
                rest = list(islice(matches(column + 1, lists[1:], leniency), 2))
                if not rest:
                    # Starting at a later column leaves the other lists even fewer.
                    return
                yield from ((column, *own) for own in rest)

    found = next(filter(None, (list(islice(matches(0, stored, n), 2)) for n in range(3))), [])
    if len(found) != 1:
        raise InputError(
            "The LightGBM model lists pandas categories, but not the columns that they belong to, "
            "and the columns' ranges do not settle it.",
            "Fit it with unordered categoricals for all its categorical columns, or with codes.",
        )
    return found[0]


class CatBoostModel(BoostedModel):
    library = "CatBoost"

    def __init__(self, given: Any) -> None:
        self.objective = loss_of(given)
        is_classifier, names = hasattr(given, "predict_proba"), given.feature_names_
        has_labels = is_classifier and self.objective in ("MultiLogloss", "MultiCrossEntropy")
        classes = (list(given.classes_) or [0, 1]) if is_classifier and not has_labels else None
        is_named = all(names) and names != list(map(str, range(len(names))))
        super().__init__(given, len(names), names if is_named else None, classes)
        if given.get_embedding_feature_indices():
            raise InputError(
                "The CatBoost model has embedding features, which a table's cells cannot hold.",
                "Fit it with one column for each value of the embedding.",
            )
        self.is_multilabel = has_labels
        self.text_columns = [*given.get_cat_feature_indices(), *given.get_text_feature_indices()]
        if classes and len(classes) == 2 and (cutoff := given.get_probability_threshold()) != 0.5:
            self.class_weights = [cutoff, 1 - cutoff]

    def _predict(self, rows: Any) -> _Array:
        if self.text_columns:
            rows = np.array(rows, object)
            rows[:, self.text_columns] = np.frompyfunc(_as_text, 1, 1)(rows[:, self.text_columns])
        call = getattr(self.model, "predict_proba", self.model.predict)
        return np.asarray(call(rows, thread_count=self.n_jobs))


def loss_of(model: Any) -> str:
    """Return the name of a CatBoost model's loss function. A sum of models may have none."""
    loss = json.loads(model.get_metadata().get("params", "{}")).get("loss_function", {})
    return str(loss.get("type", ""))


def _as_text(cell: Any) -> str:
    if pandas.isna(cell):
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def as_boosted_model(given: Any, library: str) -> BoostedModel:
    kinds = {"xgboost": XGBoostModel, "lightgbm": LightGBMModel, "catboost": CatBoostModel}
    if not getattr(given, "__sklearn_is_fitted__", getattr(given, "is_fitted", lambda: True))():
        raise InputError(f"The {type(given).__name__} is not fitted.", "Call its fit method first.")
    model: BoostedModel = kinds[library](given)
    return model


def read_boosted_model(path: Path, library: str) -> BoostedModel:
    """Read a library's own model file, which runs no code."""
    read = {"xgboost": _read_xgboost, "lightgbm": _read_lightgbm, "catboost": _read_catboost}
    return read[library](path)


def _text_of(path: Path) -> str:
    """Read a file that an editor or git may have given other line ends or another encoding."""
    with path.open("rb") as stream:
        encoding = text_encoding(stream.read)
    return path.read_text(encoding).removeprefix("\N{BYTE ORDER MARK}")


def _read_xgboost(path: Path) -> BoostedModel:
    import xgboost

    data = path.read_bytes()
    try:
        if not data.startswith(b"{L"):
            # XGBoost's own parser takes no white space at the start, and no escaped characters.
            data = json.dumps(json.loads(_text_of(path)), ensure_ascii=False).encode()
        elif not data.endswith(b"}"):
            raise ValueError("it ends too early")
        booster = xgboost.Booster(model_file=bytearray(data))
    except (ValueError, RecursionError) as error:
        raise _damaged(path, "XGBoost", error) from error
    # A scikit-learn wrapper leaves this mark, and stops at the best iteration when it is loaded.
    return XGBoostModel(booster, stops_at_best=booster.attr("scikit_learn") is not None)


def _read_lightgbm(path: Path) -> BoostedModel:
    import lightgbm

    try:
        text = re.sub(r"[ \t]+$", "", _text_of(path).strip(), flags=re.MULTILINE) + "\n"
        # LightGBM crashes on some files that are cut off, and takes others for a smaller model.
        _, is_whole, rest = text.partition("\nend of parameters\n")
        if not is_whole or not re.fullmatch(
            r"\s*(pandas_categorical:.+\n)?(parser:.*)?", rest, re.S
        ):
            raise ValueError("it ends too early")
        # Without the trees' sizes in bytes it reads them in order, and can report a fault.
        sizes = re.search(r"^tree_sizes=(.*)\n", text, re.MULTILINE)
        booster = lightgbm.Booster(model_str=text.replace(sizes[0], "") if sizes else text)
        if sizes and booster.num_trees() != len(sizes[1].split()):
            raise ValueError(f"only {booster.num_trees()} of its trees can be read")
    except (ValueError, lightgbm.basic.LightGBMError) as error:
        raise _damaged(path, "LightGBM", error) from error
    return LightGBMModel(booster)


def _read_catboost(path: Path) -> BoostedModel:
    import catboost

    try:
        model = catboost.CatBoost().load_model(str(path))
    except catboost.CatBoostError as error:
        raise _damaged(path, "CatBoost", error) from error
    # The file does not name its wrapper, which decides what `predict` gives.
    if len(model.classes_) or loss_of(model).endswith(("Logloss", "CrossEntropy")):
        model = catboost.CatBoostClassifier().load_model(str(path))
    elif loss_of(model) in ("Poisson", "Tweedie", "RMSEWithUncertainty"):
        model = catboost.CatBoostRegressor().load_model(str(path))
    return CatBoostModel(model)


def _damaged(path: Path, library: str, error: Exception) -> InputError:
    # The libraries start a message with the time and a place in their own code.
    cause = re.sub(r"^.*?\.(cc|cpp|h):\d+: ", "", str(error).partition("\n")[0])[:160]
    return InputError(f"{path} is not a whole {library} model: {cause.rstrip('.: ')}.", _SAVE_AGAIN)
