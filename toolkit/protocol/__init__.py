"""The wire formats of the Open Inference Protocol, shared by the server and the load generator."""

from importlib.util import find_spec

from toolkit.errors import SystemFault


def require_serve_extra(purpose: str, *modules: str) -> None:
    """Raise a clear error if the protocol's optional libraries, or `modules`, are not installed."""
    if missing := [name for name in ("aiohttp", "grpc", "orjson", *modules) if not find_spec(name)]:
        raise SystemFault(
            f"{purpose} needs {', '.join(missing)}, which this environment lacks.",
            'Install toolkit with its extra: `pip install ".[serve]"` in its folder.',
        )
