"""The origin of a model that runs on an engine, whose converter makes each variant of it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Self

from toolkit import progress
from toolkit.backends import Backend, backend_named, default_backend, engines_for
from toolkit.bundle import Bundle
from toolkit.bundle.generation import ModelKind
from toolkit.convert.engines.conversion import PARAGRAPH
from toolkit.convert.engines.converters import CONVERTERS
from toolkit.data import DatasetSpec
from toolkit.errors import InputError, Unsupported, flag_for
from toolkit.models.origin import Origin
from toolkit.models.recipes import Recipe


@dataclass(frozen=True)
class EngineOrigin(Origin):
    kind: ModelKind = field(kw_only=True)
    model_type: str | None = field(default=None, kw_only=True)
    # Makes a format by one of its converter's recipes, with a text to calibrate on or an empty one.
    # A model that is converted already has none.
    convert: Callable[[str, str, str], Bundle] | None = field(default=None, kw_only=True)

    @property
    def engines(self) -> list[Backend]:
        engines = engines_for(self.kind, self.model_type)
        return [own for own in engines if self.native in (None, own.format)]

    @property
    def format(self) -> str:
        return self.engines[0].format

    def backend(self, name: str | None, variants: Collection[str | None]) -> Backend:
        if name:
            return backend_named(name)
        able = (own for own in self.engines if not any(self.refusal(own, v) for v in variants))
        return default_backend(next(able, self.engines[0]).format)

    def backends_to_compare(self, variants: Collection[str | None]) -> list[Backend]:
        return [self.backend(None, variants)]

    def refusal(self, backend: Backend, variant: str | None) -> Unsupported | None:
        if backend not in self.engines:
            return Unsupported(
                f"{backend.name} does not run {self.name}.",
                f"Use {' or '.join(own.name for own in self.engines)}.",
            )
        if variant in (None, self.variant):
            return None
        if self.convert is None:
            return Unsupported(
                f"{self.name} is converted already, as {self.variant}, and {variant} cannot be "
                "made from that.",
                "Leave out --variant, or give the Hugging Face model that it came from.",
            )
        if variant in backend.variants:
            return None
        able = next((own for own in self.engines if variant in own.variants), None)
        return Unsupported(
            f"{backend.name} has no {variant} variant of {self.name}.",
            f"Use --backend {able.name}." if able else f"It has {', '.join(backend.variants)}.",
        )

    def bundle(self, model_format: str | None = None) -> Bundle:
        self._check_format(model_format)
        return super().bundle(model_format)

    def in_variant(self, recipe: Recipe, model_format: str | None) -> Bundle:
        """Convert the checkpoint as a Recipe asks. Its float form is not made on the way."""
        self._check_format(model_format)
        backend = default_backend(model_format) if model_format else None
        backend = backend or self.backend(None, [recipe.variant])
        if refusal := self.refusal(backend, recipe.variant):
            raise refusal
        variant = recipe.variant or self.variant
        data = recipe.calibration if self.takes_calibration(backend, variant) else None
        for name in recipe.option_names:
            if not (data and name == "calibration"):
                progress.warn(f"{variant} on {backend.name} does not use {flag_for(name)}.")
        if not (recipe.steps and self.convert):
            return self.bundle(backend.format)
        method = CONVERTERS[backend.format].default_for(variant)
        return self.convert(
            backend.format, method, PARAGRAPH.join(self.texts_in(data) if data else ())
        )

    def takes_calibration(self, backend: Backend, variant: str) -> bool:
        """Return whether typical text makes this variant more accurate."""
        if self.convert is None:
            return False
        return CONVERTERS[backend.format].takes_calibration(self.kind, self.model_type, variant)

    def texts_in(self, data: DatasetSpec) -> list[str]:
        """Read the texts to calibrate on."""
        examples = self.task_type().read_for_tuning(data.path, data.columns, data.task_options)
        if not (texts := [own for own in examples.inputs if own.strip()]):
            raise InputError(f"{data.path} holds no text.", "Give --calibration typical text.")
        return texts

    def transformed(self, change: Callable[[Bundle], Bundle]) -> Self:
        origin, convert = super().transformed(change), self.convert
        return replace(origin, convert=convert and (lambda *given: change(convert(*given))))

    def _check_format(self, model_format: str | None) -> None:
        if model_format not in (None, *(formats := [own.format for own in self.engines])):
            raise Unsupported(
                f"{self.name} has no {model_format} format.", f"It has {', '.join(formats)}."
            )
