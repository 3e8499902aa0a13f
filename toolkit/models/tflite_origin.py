"""The origin of a .tflite file, which runs on LiteRT unless another variant is to be made of it."""

from collections.abc import Collection
from dataclasses import dataclass

from toolkit.backends import Backend, default_backend
from toolkit.models.origin import Origin


@dataclass(frozen=True)
class TfliteOrigin(Origin):
    """Running the file as it is saves installing TensorFlow, which converting it takes."""

    def backend(self, name: str | None, variants: Collection[str | None]) -> Backend:
        given = {self.variant, *(v for v, own in self.supplied.items() if own.native == "tflite")}
        if name is None and set(variants) <= {None, *given}:
            return default_backend("tflite")
        return super().backend(name, variants)
