"""Tree ensembles as C code, which TL2cgen writes and the system's compiler builds."""

import os
import pickle
import platform
import sys
from contextlib import redirect_stdout
from functools import partial
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import Backend, Settings
from toolkit.backends.numpy import NumpySession
from toolkit.builds.catalog import Build
from toolkit.files import home, locked, staged

if TYPE_CHECKING:
    from toolkit.backends.formats.tree_ensembles import Ensemble
    from toolkit.backends.trees.graphs import Sums

# A compiler's time grows faster than a function's size, so the trees go into several files.
_NODES_IN_A_FILE = 4000
# More would keep the compiler busy for many minutes.
_MAX_NODES = 500_000


def _treelite_model(ensemble: "Ensemble", width: int, set_features: list[int]) -> Any:
    """Build a tree for each target of each tree. Splits on sets read the columns after `width`."""
    from treelite import model_builder as api

    trees = [
        (visits, root, target, column.tolist())
        for visits, (root, targets, values) in zip(
            ensemble.visits(), ensemble.leaf_values(), strict=True
        )
        for target, column in zip(targets.tolist(), values.T, strict=True)
    ]
    if (size := sum(len(tree[0]) for tree in trees)) > _MAX_NODES:
        raise ValueError(f"its trees have {size:,} nodes, and at most {_MAX_NODES:,} are compiled")
    count, dtype = len(ensemble.base), ensemble.weights.dtype.name
    builder = api.ModelBuilder(
        threshold_type=dtype,
        leaf_output_type=dtype,
        metadata=api.Metadata(
            width + len(set_features), "kRegressor", False, count, [1] * count, (1, 1)
        ),
        tree_annotation=api.TreeAnnotation(len(trees), [own[2] for own in trees], [0] * len(trees)),
        postprocessor=api.PostProcessorFunc("identity"),
        base_scores=ensemble.base.tolist(),
    )
    for visits, root, _, values in trees:
        children = {(visit.parent, visit.is_yes): at for at, visit in enumerate(visits)}
        builder.start_tree()
        for at, (nodes, *_) in enumerate(visits):
            builder.start_node(at)
            feature, limits = int(ensemble.features[nodes[0]]), ensemble.thresholds[nodes].tolist()
            sides = {
                "default_left": bool(ensemble.missing_yes[nodes].any()),
                "left_child_key": children.get((at, True)),
                "right_child_key": children.get((at, False)),
            }
            if ensemble.is_leaf[nodes[0]]:
                builder.leaf(values[nodes[0] - root])
            elif ensemble.is_equal[nodes[0]]:
                if any(own < 0 or own % 1 for own in limits):
                    raise ValueError("its trees have categories that are not whole numbers from 0")
                builder.categorical_test(
                    width + set_features.index(feature),
                    category_list=sorted(map(int, limits)),
                    category_list_right_child=False,
                    **sides,
                )
            else:
                builder.numerical_test(feature, limits[0], opname="<=", **sides)
            builder.end_node()
        builder.end_tree()
    return builder.commit()


def _compiled(ensemble: "Ensemble", has_softmax: bool, threads: int) -> "Sums":
    import tl2cgen
    from scipy.special import softmax

    width, dtype = int(ensemble.features.max()) + 1, ensemble.weights.dtype
    set_features = np.unique(ensemble.features[ensemble.is_equal]).tolist()
    # The code uses no extension of the instruction set, so it suits every CPU of its architecture.
    key = vars(ensemble), tl2cgen.__version__, sys.platform, platform.machine(), platform.libc_ver()
    name = f"trees-{sha256(pickle.dumps(key)).hexdigest()[:32]}"
    library = home() / "compiled" / f"{name}.so"
    with locked(name, "compiling the same trees"):
        if not library.exists():
            model = _treelite_model(ensemble, width, set_features)
            files = len(ensemble.no) // _NODES_IN_A_FILE + 1
            title = "Compiling the trees with TL2cgen"
            # TL2cgen prints its log, where a command's results would go.
            with progress.step(title), staged(library) as staging, redirect_stdout(None):
                parameters = {"parallel_comp": files, "quantize": 1}
                tl2cgen.export_lib(
                    model, os.environ.get("CC", "gcc"), staging, parameters, nthread=threads
                )
    predictor = tl2cgen.Predictor(library, nthread=threads)

    def sums(rows: NDArray[Any]) -> NDArray[np.float64]:
        rows = rows[:, :width]
        if set_features:
            # TL2cgen would drop a category's fraction, where ONNX finds no match.
            codes = rows[:, set_features]
            rows = np.hstack([rows, np.where(np.floor(codes) < codes, -1, codes)])
        found = predictor.predict(tl2cgen.DMatrix(np.ascontiguousarray(rows, dtype)))
        found = np.asarray(found, np.float64).reshape(len(rows), -1)
        return np.asarray(softmax(found, axis=1) if has_softmax else found)

    return sums


def _open_session(model: Path, settings: Settings) -> NumpySession:
    from toolkit.backends.trees.graphs import compiled_steps

    sums = partial(_compiled, threads=settings.threads)
    return NumpySession(model, partial(compiled_steps, compile_trees=sums))


BACKEND = Backend(
    name="tl2cgen",
    build=Build(
        name="tl2cgen",
        packages=("tl2cgen==1.0.0", "treelite==4.1.2", "onnx==1.24.0"),
        purpose=lambda _: "Compiles tree ensembles to C.",
        arches=("x86_64",),
        is_on_demand=True,
    ),
    format="onnx",
    variants=("float",),
    open=_open_session,
    import_runtime=lambda: import_module("tl2cgen"),
    operator_seconds=lambda model, settings, *run: _open_session(model, settings).profile(*run),
    is_usual_for_boosters=True,
    tokenizes_texts=False,
    # One library serves every shape, so the compiled model is also the one that is checked.
    compiles="tl2cgen",
)
