"""`toolkit.load`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from numpy.typing import ArrayLike, NDArray

from toolkit.backends import Backend, Session, Settings, backend_named, default_backend
from toolkit.backends.loading import blame_the_model, open_checked
from toolkit.backends.shapes import conform
from toolkit.builds import environments
from toolkit.bundle import Bundle
from toolkit.data import Columns
from toolkit.errors import InputError
from toolkit.files import using_home
from toolkit.hardware import Machine, default_threads, detect
from toolkit.inference.remote import RemoteSession
from toolkit.zoo.resolve import ModelName, ModelOptions, Origin, resolve
from toolkit.zoo.variants import Int8Options, in_variant


class Model:
    """A Bundle, loaded on a backend. Threads may share it."""

    def __init__(self, bundle: Bundle, backend: Backend, threads: int) -> None:
        self.bundle = bundle
        self.backend = backend.name
        self.threads = threads
        self.variant = bundle.info.variant
        self.inputs = bundle.info.inputs
        self.outputs = bundle.info.outputs
        importable = environments.running(backend.build) is not None
        opener = open_checked if importable else RemoteSession
        self._session: Session | None = opener(bundle, backend, Settings(threads))

    def infer(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Run one batch. Inputs and outputs have the source model's names."""
        session = self._session
        if session is None:
            raise InputError("The model is closed.", "Load it again.")
        try:
            return session.infer(conform(self.bundle.info, inputs))
        except Exception as error:
            blame_the_model(f"run {self.bundle.info.name}", error)

    def close(self) -> None:
        """Free the model's memory, and its worker if it has one."""
        if isinstance(self._session, RemoteSession):
            self._session.close()
        self._session = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.bundle.info.name} {self.variant} on {self.backend}>"


@using_home()
def load(
    model: ModelName,
    *,
    variant: str | None = None,
    backend: str | None = None,
    threads: int | None = None,
    calibration: str | Path | None = None,
    columns: Columns | None = None,
    **model_options: Any,
) -> Model:
    """Load any MODEL: a Bundle in its own variant and anything else in float, unless asked."""
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise InputError(f"A model cannot run on {threads!r} threads.", "Use 1 or more.")
    origin = resolve(model, ModelOptions(**model_options))
    options = Int8Options(detect(), calibration, columns or Columns())
    return load_origin(origin, variant, backend, threads, options)


def load_origin(
    origin: Origin,
    variant: str | None,
    backend: str | None,
    threads: int | None,
    options: Int8Options,
) -> Model:
    runtime = backend_named(backend) if backend else default_backend(origin.format or "onnx")
    if variant and (refusal := runtime.refusal(variant)):
        raise refusal
    bundle = in_variant(origin.bundle(runtime.format), variant, options)
    return Model(bundle, runtime, threads or _default_threads(options.machine))


def _default_threads(machine: Machine) -> int:
    """`toolkit exec --cpus` has no quota to show its limit by, so it names the count."""
    named, fitted = os.environ.get("TOOLKIT_THREADS", ""), default_threads(machine)
    return min(int(named), fitted) if named.isdecimal() and int(named) else fitted
