"""The origin of a scikit-learn estimator, whose ONNX form is used only if it is exact."""

from collections.abc import Collection
from dataclasses import dataclass, field

from toolkit import progress
from toolkit.backends import Backend, table_backends
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.data.bad_rows import set_aside
from toolkit.errors import Unsupported
from toolkit.models.origin import Origin
from toolkit.models.sources.estimators import Estimator, difference_on, step_at_fault
from toolkit.tasks import task_of


@dataclass(frozen=True)
class EstimatorOrigin(Origin):
    """An estimator. It stays on the sklearn backend if its conversion fails or is wrong."""

    # The estimator itself, if it was given as a Python object.
    estimator: Estimator | None = None
    # Why the estimator cannot be had in a format, and the reasons that the user has been told.
    _refusals: dict[str, Unsupported] = field(default_factory=dict, init=False)
    _warnings: set[str] = field(default_factory=set, init=False)

    def _preferred_format(self) -> str:
        if (refusal := self._conversion_refusal()) is None:
            return "onnx"
        if refusal.message not in self._warnings:
            self._warnings.add(refusal.message)
            progress.warn(f"{refusal.message} So {self.name} stays on the sklearn backend.")
        return "sklearn"

    @property
    def has_variants(self) -> bool:
        return False

    def bundle(self, model_format: str | None = None) -> Bundle:
        wanted = model_format or self.format
        if wanted not in self._refusals:
            try:
                return super().bundle(wanted)
            except Unsupported as error:
                self._refusals[wanted] = error
        raise self._refusals[wanted]

    def backends_to_compare(self, variants: Collection[str | None]) -> list[Backend]:
        default = self.backend(None, variants)
        return table_backends() if default.format == "onnx" and not self.info else [default]

    def needs_conversion_check(self, asked: Collection[str | None]) -> bool:
        # A Bundle stays in its format unless another is asked for.
        named = set(filter(None, asked))
        is_wanted = bool(named - {"sklearn"}) if named else self.info is None
        return is_wanted and self._conversion_refusal() is None

    def check_conversion(self, rows: Examples, asked: Collection[str | None]) -> None:
        from toolkit.convert.sklearn.comparison import USE_SKLEARN

        if self.needs_conversion_check(asked):
            source, converted = self.bundle("sklearn"), self.bundle("onnx")
            if rows.skip_bad_rows:
                rows = set_aside(rows, task_of(source).processor.faults(rows))
            if rows and (difference := difference_on(self.estimator, source, converted, rows)):
                self._refusals["onnx"] = Unsupported(difference, USE_SKLEARN)

    def step_at_fault(self, rows: Examples) -> str | None:
        return step_at_fault(self.estimator, self.bundle("sklearn"), rows)

    def _conversion_refusal(self) -> Unsupported | None:
        """Convert the estimator, and return the reason if it has no ONNX form that is right."""
        # An estimator that cannot even be loaded is an error, and not a refused conversion.
        self.bundle("sklearn")
        try:
            self.bundle("onnx")
        except Unsupported as error:
            return error
        return None
