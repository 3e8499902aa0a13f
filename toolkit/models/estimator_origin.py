"""The origin of an estimator or a booster, whose ONNX form is used only if it is exact."""

from collections.abc import Collection
from dataclasses import dataclass, field

from toolkit import progress
from toolkit.backends import Backend
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.data.bad_rows import set_aside
from toolkit.errors import Unsupported
from toolkit.hardware import detect
from toolkit.models.origin import Origin
from toolkit.models.sources.estimators import Estimator, difference_on, step_at_fault
from toolkit.tasks import task_of


@dataclass(frozen=True)
class EstimatorOrigin(Origin):
    """An estimator. It stays on its library's backend if its conversion fails or is wrong."""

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
            progress.warn(f"{refusal.message} So {self.name} stays on the {self.native} backend.")
        return str(self.native)

    @property
    def has_variants(self) -> bool:
        return False

    def bundle(self, model_format: str | None = None) -> Bundle:
        wanted = model_format or self.format
        if wanted not in self._refusals:
            try:
                return super().bundle(wanted)
            except Unsupported as error:
                self._refuse(wanted, error.message, error.hint)
        raise self._refusals[wanted]

    def _refuse(self, model_format: str, message: str, hint: str) -> None:
        own_hint = hint.replace(" sklearn", f" {self.native}")
        self._refusals[model_format] = Unsupported(message, own_hint)

    @property
    def boosted_trees(self) -> str | None:
        table = None if self.native == "sklearn" else self.bundle(self.native).info.table
        return table.boosted_trees if table else None

    def backends_to_compare(self, variants: Collection[str | None]) -> list[Backend]:
        default = self.backend(None, variants)
        if default.format != "onnx" or self.info:
            return [default]
        usable = (own for own in self.table_backends() if not own.build.unsuited(detect()))
        return [own for own in usable if not own.missing_tool()]

    def needs_conversion_check(self, asked: Collection[str | None]) -> bool:
        # A Bundle stays in its format unless another is asked for.
        named = set(filter(None, asked))
        is_wanted = bool(named - {self.native}) if named else self.info is None
        return is_wanted and self._conversion_refusal() is None

    def check_conversion(self, rows: Examples, asked: Collection[str | None]) -> None:
        from toolkit.convert.sklearn.comparison import USE_SKLEARN

        if self.needs_conversion_check(asked):
            source, converted = self.bundle(self.native), self.bundle("onnx")
            if rows.skip_bad_rows:
                rows = set_aside(rows, task_of(source).processor.faults(rows))
            if rows and (difference := difference_on(self.estimator, source, converted, rows)):
                self._refuse("onnx", difference, USE_SKLEARN)

    def step_at_fault(self, rows: Examples) -> str | None:
        return step_at_fault(self.estimator, self.bundle(self.native), rows)

    def _conversion_refusal(self) -> Unsupported | None:
        """Convert the estimator, and return the reason if it has no ONNX form that is right."""
        # An estimator that cannot even be loaded is an error, and not a refused conversion.
        self.bundle(self.native)
        try:
            self.bundle("onnx")
        except Unsupported as error:
            return error
        return None
