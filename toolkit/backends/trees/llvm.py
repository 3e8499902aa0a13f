"""Tree ensembles on vector kernels, which LLVM compiles in memory for this CPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

from toolkit.backends import Backend, Settings
from toolkit.backends.numpy import NumpySession
from toolkit.builds.catalog import Build


def _open_session(model: Path, settings: Settings) -> NumpySession:
    from toolkit.backends.trees.graphs import compiled_steps
    from toolkit.backends.trees.vectorized import tree_sums

    pool = ThreadPoolExecutor(max(settings.threads - 1, 1))
    sums = partial(tree_sums, threads=settings.threads, pool=pool)
    return NumpySession(model, partial(compiled_steps, compile_trees=sums))


BACKEND = Backend(
    name="llvm-trees",
    build=Build(
        name="llvm-trees",
        packages=("llvmlite==0.50.0", "onnx==1.24.0"),
        purpose=lambda _: "Runs tree ensembles on vector kernels that are compiled for the CPU.",
        accepts=(("llvmlite>=0.46", "onnx>=1.18"),),
    ),
    format="onnx",
    variants=("float",),
    open=_open_session,
    import_runtime=lambda: import_module("toolkit.backends.trees.vectorized"),
    operator_seconds=lambda model, settings, *run: _open_session(model, settings).profile(*run),
    is_usual_for_boosters=True,
    is_reentrant=True,
    tokenizes_texts=False,
)
