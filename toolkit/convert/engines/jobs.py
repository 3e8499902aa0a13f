"""The jobs that finish an engine's Bundle. They run in the engine's own build."""

from toolkit.backends import Settings, default_backend
from toolkit.backends.checks.loading import blaming_the_model, open_unchecked
from toolkit.backends.checks.parity import deviation, read_cases, record_cases, write_cases
from toolkit.bundle import Bundle, seal
from toolkit.hardware import default_threads, detect


def run_references(bundle: Bundle) -> tuple[Bundle, float]:
    """Return the Bundle, and how far its outputs are from the source model's.

    A quantized model gets its own outputs as the reference, which later checks then expect.
    """
    info, backend = bundle.info, default_backend(bundle.info.format)
    session = open_unchecked(bundle, backend, Settings(default_threads(detect())))
    expected = read_cases(bundle.path)
    with blaming_the_model(f"run {info.name} on {backend.name}"):
        found = record_cases(session, (case.inputs for case in expected))
    if not info.is_exact:
        write_cases(bundle.path, found)
    return seal(bundle.path, info), deviation(expected, found)
