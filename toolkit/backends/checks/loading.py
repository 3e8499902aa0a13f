"""Opening a Bundle on a backend, and checking that it gives its reference outputs there."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import NoReturn

from packaging.version import Version

from toolkit import progress
from toolkit.backends import BACKENDS, Backend, Session, Settings, default_backend
from toolkit.backends.cascade import CascadeSession, stage_settings
from toolkit.backends.checks.parity import read_cases, run_parity_check
from toolkit.builds.environments import Environment, running
from toolkit.builds.settings import cpu_kind
from toolkit.bundle import Bundle
from toolkit.bundle.info import MAIN_COMPONENT
from toolkit.errors import (
    InputError,
    SystemFault,
    ToolkitError,
    explain,
    first_words,
    out_of_memory,
)
from toolkit.files import has_passed, record_pass
from toolkit.hardware import default_threads, detect

# One different rounding causes others, so correct int8 runtimes differ by up to about 0.1. A model
# whose sums overflow into nonsense is near 1.
FLOAT_TOLERANCE = 0.01
ROUNDED_TOLERANCE = 0.2


def blame_the_model(action: str, error: Exception) -> NoReturn:
    """Raise any error that a runtime gave about a model or its inputs as a ToolkitError."""
    if isinstance(error, ToolkitError):
        raise error
    cause = first_words(error)
    if isinstance(error, ImportError):
        raise SystemFault(
            f"The runtime does not import: {cause}.",
            "Run `toolkit clean --builds`, then `toolkit setup`.",
        ) from error
    if re.search(r"bad_alloc|(to|can't) allocate", cause):
        raise out_of_memory() from error
    hint = "Check the model file and its inputs' shapes, or try another --backend."
    if re.search("Unsupported model IR version|official support for domain", cause):
        hint = "The file is newer than this runtime. Export it for an older version of ONNX."
    raise explain(error) or InputError(f"Could not {action}: {cause}", hint) from error


@contextmanager
def blaming_the_model(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        blame_the_model(action, error)


def open_unchecked(bundle: Bundle, backend: Backend, settings: Settings) -> Session:
    return _open(bundle, backend, settings, _open_graph)


def open_checked(bundle: Bundle, backend: Backend, settings: Settings) -> Session:
    """Open a Bundle, with a parity check if this kind of CPU has not run it yet."""
    return _open(bundle, backend, settings, _open_checked_graph)


def _open(
    bundle: Bundle,
    backend: Backend,
    settings: Settings,
    open_graph: Callable[[Bundle, Backend, Settings], Session],
) -> Session:
    """Open the main component. A task reaches any others through the session's `component`."""
    info = bundle.info
    if not info.components:
        return open_graph(bundle, backend, settings)

    @cache
    def component(name: str) -> Session:
        part, own = bundle.component(name), stage_settings(info, name, settings)
        return open_graph(
            part, backend if part is bundle else backend_for_component(part, backend), own
        )

    if info.cascade and not info.cascade.options:
        return CascadeSession(info, component)
    return SimpleNamespace(infer=component(MAIN_COMPONENT).infer, component=component)


def _open_graph(bundle: Bundle, backend: Backend, settings: Settings) -> Session:
    settings = settings_for(bundle, backend, settings)
    with blaming_the_model(f"load {bundle.info.name} on {backend.name}"):
        try:
            return backend.open(bundle.model_path, settings)
        except Exception:
            _check_release(bundle, backend)
            raise


def _check_release(bundle: Bundle, backend: Backend) -> None:
    """Raise an error if a runtime that failed is older than the Bundle says that it needs."""
    package = backend.build.name
    if needed := bundle.info.oldest_runtime.get(package):
        installed = getattr(backend.import_runtime(), "__version__", needed)
        if Version(installed) < Version(needed):
            raise SystemFault(
                f"{bundle.info.name} needs {package} {needed} or later, and this is {installed}.",
                f"Upgrade it with `pip install '{package}>={needed}'`, or write the model for an "
                "older runtime with `toolkit get model MODEL --opset N`.",
            )


def _open_checked_graph(bundle: Bundle, backend: Backend, settings: Settings) -> Session:
    session = _open_graph(bundle, backend, settings)
    _check(bundle, backend, None if backend.compiles else session)
    return session


def settings_for(bundle: Bundle, backend: Backend, settings: Settings) -> Settings:
    """Add to `settings` what the Bundle's variant needs on this CPU."""
    info = bundle.info
    settings = replace(settings, bf16=info.variant == "bf16")
    if info.target and not info.target.suits(detect().features):
        if settings.bf16:
            raise SystemFault(
                f"{info.name} is bf16, for {info.target.name}, and this CPU has no bf16.",
                "Use the float model or --variant int8 here.",
            )
        if not backend.has_exact_int8:
            raise SystemFault(
                f"{_made_for(bundle)}, so its int8 sums could overflow on {backend.name}.",
                "Get it for this CPU: `toolkit get model MODEL --variant int8`, with no --target.",
            )
        progress.warn(f"{_made_for(bundle)}. It runs on slower kernels that cannot overflow.")
        settings = replace(settings, exact_int8=True)
    return settings


def backend_for_component(component: Bundle, main: Backend) -> Backend:
    """A component runs on the main one's backend if that takes it, and otherwise on the default."""
    info = component.info
    if info.format == main.format and info.variant in main.variants:
        return main
    return default_backend(info.format, [info.variant])


def is_checked(bundle: Bundle, backend: Backend, environment: Environment | None) -> bool:
    return has_passed(_check_key(bundle, backend, environment))


def check(bundle: Bundle, backend_name: str) -> None:
    """Refuse a Bundle that does not reproduce its reference outputs here."""
    for name in bundle.info.cascade.components if bundle.info.cascade else ():
        _check(bundle.component(name), BACKENDS[backend_name], None)
    _check(bundle, BACKENDS[backend_name], None)


def reference_deviation(bundle: Bundle, backend_name: str) -> float:
    return _deviation(bundle, BACKENDS[backend_name], None)


def _deviation(bundle: Bundle, backend: Backend, session: Session | None) -> float:
    session = session or _open_graph(bundle, backend, Settings(default_threads(detect())))
    with blaming_the_model(f"run {bundle.info.name} on {backend.name}"):
        return run_parity_check(session, read_cases(bundle.path))


def _check(bundle: Bundle, backend: Backend, session: Session | None) -> None:
    identity = _check_key(bundle, backend, running(backend.build))
    if has_passed(identity):
        return
    # Compiling for each reference shape would take minutes, so the uncompiled model is checked.
    backend = BACKENDS[backend.compiles or backend.name]
    found = _deviation(bundle, backend, session)
    quantization = bundle.info.quantization
    tolerance = FLOAT_TOLERANCE if bundle.info.is_exact else ROUNDED_TOLERANCE
    if found > tolerance:
        raise SystemFault(
            f"{bundle.info.name} ({bundle.info.variant}) gives wrong answers with {backend.name} "
            f"on this CPU: they differ from its reference outputs by {found:.2f} of their spread, "
            f"and the tolerance is {tolerance}.",
            "Try another --backend."
            if quantization is None or quantization.weight_bits == 7
            else "8-bit weights overflow on x86 without VNNI. Quantize the float model for this "
            "CPU: `toolkit get model FLOAT_MODEL --variant int8`.",
        )
    record_pass(identity)


def _check_key(bundle: Bundle, backend: Backend, environment: Environment | None) -> list[object]:
    """Return everything that a passed parity check depends on."""
    versions = dict(environment.versions) if environment else None
    name = backend.compiles or backend.name
    if plugin := BACKENDS.plugin(name):
        name = f"{name} {plugin.package} {plugin.version}"
    return ["parity", bundle.checksum, name, versions, cpu_kind(detect())]


def _made_for(bundle: Bundle) -> str:
    target = bundle.info.target.name if bundle.info.target else "another CPU"
    return f"{bundle.info.name} has 8-bit weights for {target}, and this CPU has no VNNI"
