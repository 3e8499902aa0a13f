"""Where a model comes from, and its Bundles by format and variant."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from toolkit import progress
from toolkit.backends import BACKENDS, Backend, backend_named, default_backend, table_backends
from toolkit.bundle import TEXT, Bundle, BundleInfo
from toolkit.convert.sklearn.comparison import USE_SKLEARN
from toolkit.data import Examples
from toolkit.errors import Unsupported
from toolkit.models.conversions import converted
from toolkit.models.sources.estimators import Estimator, difference_on
from toolkit.models.variants import VariantOptions, in_variant
from toolkit.tasks import TASKS, Task, task_name, task_type_of


@dataclass(frozen=True)
class Origin:
    """Finding one is quick; `bundle` may take minutes."""

    name: str
    task: str | None
    # From a format to the model as it comes, before any change of variant.
    make: Callable[[str], Bundle]
    # The format of a model that comes as a file; None if it is exported to each.
    native: str | None = None
    variant: str = "float"
    # Of a model that comes as a Bundle.
    info: BundleInfo | None = None
    # Other variants that came with it, in one folder.
    supplied: Mapping[str, "Origin"] = field(default_factory=dict)
    # Of a model that comes as an object, and of one of the zoo's estimators.
    estimator: Estimator | None = None
    features: int | None = None
    _made: dict[str, Bundle] = field(default_factory=dict, init=False)
    # Why an estimator cannot be had in a format, and the causes that the user has been told.
    _refused: dict[str, Unsupported] = field(default_factory=dict, init=False)
    _told: set[str] = field(default_factory=set, init=False)

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        info = bundle.info
        if info.task:
            # This refuses a task that is not installed, and makes a plug-in known to workers.
            TASKS.plugin(task_name(info.task))
        if not any(backend.format == info.format for backend in BACKENDS.values()):
            raise Unsupported(
                f"{info.name} is in the format {info.format!r}, which no installed backend takes.",
                "Install the package that adds a backend for it.",
            )
        return cls(
            info.name, info.task, lambda f: converted(bundle, f), info.format, info.variant, info
        )

    @property
    def format(self) -> str:
        """The one to use unless a backend says otherwise. A changed model is left as it is.

        An estimator is converted to find out, and stays as it is if its conversion is not right.
        """
        if self.native and (self.info or self.variant != "float"):
            return self.native
        if (refusal := self.conversion_refusal()) is None:
            return "onnx"
        if refusal.message not in self._told:
            self._told.add(refusal.message)
            progress.warn(f"{refusal.message} So {self.name} stays on the sklearn backend.")
        return "sklearn"

    @property
    def has_variants(self) -> bool:
        """Whether int8 and pruned variants can be made of it. An estimator is kept exact."""
        return task_type_of(self.info).has_variants if self.info else self.native != "sklearn"

    def conversion_refusal(self) -> Unsupported | None:
        """Why an estimator has no ONNX form that is right; None if it has, and for other models."""
        if self.native != "sklearn":
            return None
        self.bundle(self.native)
        try:
            self.bundle("onnx")
        except Unsupported as error:
            return error
        return None

    def check_conversion(self, rows: Examples, asked: Collection[str | None] = ()) -> None:
        """Refuse an estimator's ONNX form from now on, if it is wrong on a sample of `rows`.

        `asked` has the backends or the format that the user named, if any.
        """
        if not self._is_converted_for(asked):
            return
        native = self.bundle(self.native)
        if difference := difference_on(self.estimator, native, self.bundle("onnx"), rows):
            self._refused["onnx"] = Unsupported(difference, USE_SKLEARN)

    def check_calibration(self, options: VariantOptions, asked: Collection[str | None]) -> None:
        """An estimator has nothing to calibrate, so those rows check its conversion."""
        if options.calibration is not None and self._is_converted_for(asked):
            rows = self.task_type().read(Path(options.calibration), options.columns)
            self.check_conversion(rows, asked)

    def _is_converted_for(self, asked: Collection[str | None]) -> bool:
        """Whether it is an estimator whose ONNX form would be used. A Bundle stays as it came."""
        named = set(filter(None, asked))
        is_wanted = bool(named - {"sklearn"}) if named else self.info is None
        return self.native == "sklearn" and is_wanted and self.conversion_refusal() is None

    def backend(self, name: str | None, variants: Collection[str | None]) -> Backend:
        """The one named; by default one that runs these variants, or the model's own."""
        if name:
            return backend_named(name)
        wanted = list(filter(None, variants)) or [self.variant]
        own = next((self.supplied[v] for v in wanted if v in self.supplied), self)
        tuned = self.info.tuning.backend if self.info and self.info.tuning else None
        return default_backend(own.format, wanted, tuned)

    def rivals(self, variants: Collection[str | None]) -> list[Backend]:
        """What to race by default: the model's own framework first, and then its conversion."""
        usual = self.backend(None, variants)
        if self.info or self.native in (None, "onnx"):
            return [usual]
        if self.native == "sklearn":
            is_converted = usual.format == "onnx"
            return table_backends() if is_converted else [usual]
        return list(dict.fromkeys([default_backend(str(self.native)), usual]))

    def task_type(self) -> type[Task]:
        """Known without an export where possible, so that bad data is reported before one."""
        return TASKS.get(self.task or "") or task_type_of(self.bundle(self.native).info)

    def bundle(self, model_format: str | None = None) -> Bundle:
        wanted = model_format or self.format
        if wanted in self._refused:
            raise self._refused[wanted]
        if wanted not in self._made:
            try:
                self._made[wanted] = self.make(wanted)
            except Unsupported as error:
                if self.native == "sklearn":
                    self._refused[wanted] = error
                raise
        return self._made[wanted]

    def in_variant(
        self, model_format: str | None, variant: str | None, options: VariantOptions
    ) -> Bundle:
        if variant and variant in self.supplied:
            return self.supplied[variant].bundle(model_format)
        return in_variant(self.bundle(model_format), variant, options)

    def refusal(self, backend: Backend, variant: str | None) -> Unsupported | None:
        own = self.supplied.get(variant or "", self)
        is_given = variant in (None, own.variant)
        return backend.refusal(variant or own.variant, own.native if is_given else None)

    def on(self, backend: Backend, variant: str | None, options: VariantOptions) -> Bundle:
        """The Bundle that `backend` runs as `variant`, or as it comes."""
        if refusal := self.refusal(backend, variant):
            raise refusal
        bundle = self.in_variant(backend.format, variant, options)
        if refusal := text_refusal(bundle.info, backend):
            raise refusal
        return bundle


def text_refusal(info: BundleInfo, backend: Backend) -> Unsupported | None:
    if not backend.tokenizes_texts and info.table and info.table.has_vectorizer:
        return Unsupported(
            f"{backend.name} cannot split texts into tokens, as {info.name} does.",
            "Use onnxruntime.",
        )
    if backend.carries_texts or all(spec.dtype != TEXT for spec in (*info.inputs, *info.outputs)):
        return None
    return Unsupported(
        f"{backend.name} cannot carry texts, which {info.name} has.", "Use onnxruntime."
    )
