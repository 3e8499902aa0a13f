"""A model that has been found but not yet exported, and the backends that can run it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from toolkit.backends import Backend, backend_named, default_backend, table_backends
from toolkit.bundle import Bundle, BundleInfo
from toolkit.data import Examples
from toolkit.errors import Unsupported
from toolkit.models.choices import Chosen
from toolkit.models.embeddings import without_head
from toolkit.tasks import TASKS, Task, task_type_of


@dataclass(frozen=True)
class Origin:
    """Where a model comes from. Finding that is quick, while `bundle` may take minutes."""

    name: str
    task: str | None
    # Exports or imports the model in a format, before any change of variant.
    make: Callable[[str], Bundle]
    # The format of a model that comes as a file. It is None for one that is exported to each.
    native: str | None = None
    variant: str = "float"
    # The description of a model that comes as a Bundle.
    info: BundleInfo | None = None
    # Other variants that came with it in one folder, by name.
    supplied: Mapping[str, "Origin"] = field(default_factory=dict)
    # The number of columns of one of the zoo's estimators.
    features: int | None = None
    # For a folder of several Bundles: which of them this is, and why.
    chosen: Chosen | None = None
    _bundles: dict[str, Bundle] = field(default_factory=dict, init=False)

    @property
    def format(self) -> str:
        """The format to use unless a backend needs another.

        A Bundle and a compressed model stay in the format that they came in.
        """
        if self.native and (self.info or self.variant != "float"):
            return self.native
        return self._preferred_format()

    def _preferred_format(self) -> str:
        return "onnx"

    @property
    def has_variants(self) -> bool:
        """Whether int8 and pruned variants can be made of it."""
        return task_type_of(self.info).has_variants if self.info else True

    def task_type(self) -> type[Task]:
        """Return the task, if possible without an export, so that bad data is reported first."""
        return TASKS.get(self.task or "") or task_type_of(self.bundle(self.native).info)

    def bundle(self, model_format: str | None = None) -> Bundle:
        """Return the model as it comes, in a format. Each format is made once."""
        wanted = model_format or self.format
        if wanted not in self._bundles:
            self._bundles[wanted] = without_head(self.make(wanted))
        return self._bundles[wanted]

    def transformed(self, change: Callable[[Bundle], Bundle]) -> Self:
        """Return the same model, with a change to every Bundle that is made of it."""
        return replace(self, make=lambda wanted: change(self.bundle(wanted)))

    def backend(self, name: str | None, variants: Collection[str | None]) -> Backend:
        """Return the named backend. The default is one that runs `variants`, or the model's own."""
        if name := name or (self.chosen and self.chosen.choice.backend):
            return backend_named(name)
        wanted = list(filter(None, variants)) or [self.variant]
        model = next((self.supplied[v] for v in wanted if v in self.supplied), self)
        tuned = self.info.tuning.backend if self.info and self.info.tuning else None
        if not tuned and model.format == "onnx" and self.boosted_trees == "alone":
            tuned = "llvm-trees"
        return default_backend(model.format, wanted, tuned)

    @property
    def boosted_trees(self) -> str | None:
        """The value of `TableSettings.boosted_trees`."""
        return self.info.table.boosted_trees if self.info and self.info.table else None

    def table_backends(self) -> list[Backend]:
        """Return the backends that an estimator is compared on, starting with its own library."""
        return table_backends(self.native, self.boosted_trees is not None)

    def backends_to_compare(self, variants: Collection[str | None]) -> list[Backend]:
        """Return what `bench` times by default: the model's own framework, then its conversion."""
        default = self.backend(None, variants)
        if self.info or self.native in (None, "onnx"):
            return [default]
        return list(dict.fromkeys([default_backend(str(self.native)), default]))

    def refusal(self, backend: Backend, variant: str | None) -> Unsupported | None:
        """Explain why `backend` cannot run this model as `variant`, or return None if it can."""
        model = self.supplied.get(variant or "", self)
        came_so = variant in (None, model.variant)
        return backend.refusal(variant or model.variant, model.native if came_so else None)

    def needs_conversion_check(self, asked: Collection[str | None]) -> bool:
        """Return whether a conversion would be used that real inputs may still show to be wrong.

        `asked` has the backends or the format that the user named, if any.
        """
        return False

    def check_conversion(self, rows: Examples, asked: Collection[str | None]) -> None:
        """Refuse such a conversion from now on, if it is wrong on a sample of `rows`."""

    def step_at_fault(self, rows: Examples) -> str | None:
        """Return the part of the source model whose conversion is wrong on `rows`, if known."""
        return None
