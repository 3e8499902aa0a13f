"""One step of an estimator, with the sample rows that reach it and its answers for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import dense, outputs_of

PREDICT, DECISION_FUNCTION = "predict", "decision_function"


@dataclass(frozen=True)
class Step:
    """An estimator that is converted as a whole, because it is not made of other steps."""

    name: str
    estimator: Any
    # The sample rows as scikit-learn passes them to it, and which of their columns hold texts.
    data: Any
    is_text: Sequence[bool]
    # The method whose result is wanted, or None for `transform` on the way to another step.
    method: str | None

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})" if self.name else self.kind

    @property
    def kind(self) -> str:
        return type(self.estimator).__name__

    @property
    def is_last(self) -> bool:
        return self.method is not None

    @property
    def keeps_texts(self) -> bool:
        """Whether it is an imputer that passes columns of texts on."""
        return any(self.is_text) and hasattr(self.estimator, "statistics_")

    @cached_property
    def inputs(self) -> Tensors:
        return self._as_tensors(self.data, "X", "texts")

    @cached_property
    def transformed(self) -> Any:
        return self.estimator.transform(self.data)

    @cached_property
    def outputs(self) -> Tensors:
        if self.method == PREDICT:
            return outputs_of(self.estimator)(self.data)
        if self.method == DECISION_FUNCTION:
            scores = self.estimator.decision_function(self.data).astype(np.float64)
            return {"values": scores.reshape(len(scores), -1)}
        if self.keeps_texts:
            return self._as_tensors(self.transformed, "values", "words")
        values = dense(self.transformed)
        # This is a copy, because the next step may change `transformed` in place.
        return {"values": values.astype(_float_type(values)).reshape(len(values), -1)}

    def _as_tensors(self, table: Any, numbers_name: str, texts_name: str) -> Tensors:
        """Split a table into a tensor of its numbers and a tensor of its texts."""
        is_text, tensors = np.array(self.is_text), {}
        cells = np.array(table, object) if is_text.any() else dense(table)
        cells = cells.reshape(len(cells), -1)
        if not is_text.all():
            tensors[numbers_name] = np.ascontiguousarray(cells[:, ~is_text], _float_type(cells))
        if is_text.any():
            rows = cells[:, is_text]
            texts = [[cell if isinstance(cell, str) else "" for cell in row] for row in rows]
            tensors[texts_name] = np.array(texts)
        return tensors


def _float_type(values: NDArray[Any]) -> type[np.floating]:
    return np.float32 if values.dtype == np.float32 else np.float64
