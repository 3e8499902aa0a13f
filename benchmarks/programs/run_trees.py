"""Fits a boosted model, or runs one on a library, on TL2cgen alone or on toolkit.

    run_trees.py fit LIBRARY MODEL
    run_trees.py SIDE LIBRARY MODEL THREADS

A side reads requests, one to a line. For `ROWS SECONDS` it prints the seconds that a call takes.
For `save PATH` it saves its labels for 100,000 rows that the model was not fitted on.
"""

import json
import sys
from itertools import cycle
from pathlib import Path

import numpy as np
from timing import median_seconds

TREES, FEATURES, ROWS = 500, 50, 100_000


def fit(library, path):
    """Fit a binary classifier with the library's default depth and bins."""
    random = np.random.default_rng(0)
    rows = random.normal(size=(10_000, FEATURES)).astype(np.float32)
    value = rows @ np.arange(1, FEATURES + 1) ** -0.5 + rows[:, 0] * rows[:, 1]
    target = (value + np.sin(3 * rows[:, 2]) + random.normal(size=len(rows)) > 0).astype(int)
    if library == "xgboost":
        from xgboost import XGBClassifier

        XGBClassifier(n_estimators=TREES).fit(rows, target).save_model(path)
    elif library == "lightgbm":
        from lightgbm import LGBMClassifier

        LGBMClassifier(n_estimators=TREES, verbose=-1).fit(rows, target).booster_.save_model(path)
    else:
        from catboost import CatBoostClassifier

        model = CatBoostClassifier(TREES, verbose=0, allow_writing_files=False)
        model.fit(rows, target).save_model(path)


def library_call(library, path, threads):
    """Return the library's fastest call, which gives margins. One row gets one thread."""
    if library == "xgboost":
        from xgboost import Booster

        one, many = (Booster({"nthread": own}, model_file=path) for own in (1, threads))
        return lambda rows: (many if len(rows) > 1 else one).inplace_predict(
            rows, predict_type="margin", validate_features=False
        )
    if library == "lightgbm":
        from lightgbm import Booster

        booster = Booster(model_file=path)
        return lambda rows: booster.predict(
            rows, raw_score=True, num_threads=min(threads, len(rows))
        )
    from catboost import CatBoost

    model = CatBoost().load_model(path)
    return lambda rows: model.predict(
        rows if len(rows) > 1 else rows[0], thread_count=min(threads, len(rows))
    )


def tl2cgen_call(library, path, threads):
    import tl2cgen
    import treelite

    if not (compiled := Path(f"{path}.so")).exists():
        if library == "xgboost":
            # The Treelite that TL2cgen is built on predates these two changes to the format.
            saved = json.loads(Path(path).read_bytes())
            del saved["learner"]["gradient_booster"]["model"]["cats"]
            sizes = saved["learner"]["learner_model_param"]
            sizes["base_score"] = sizes["base_score"].strip("[]")
            Path(path := f"{path}.old.json").write_text(json.dumps(saved))
        model = getattr(treelite.frontend, f"load_{library}_model")(path)
        tl2cgen.export_lib(model, "gcc", compiled, {"parallel_comp": 8, "quantize": 1})
    one, many = (tl2cgen.Predictor(compiled, nthread=own) for own in (1, threads))
    return lambda rows: (many if len(rows) > 1 else one).predict(
        tl2cgen.DMatrix(rows), pred_margin=True
    )


def toolkit_call(library, path, threads):
    import toolkit

    model = toolkit.load(path, threads=threads)
    return lambda rows: model.infer({"X": rows})["label"]


def serve(side, library, path, threads):
    make = {"toolkit": toolkit_call, "tl2cgen": tl2cgen_call}.get(side, library_call)
    call = make(library, path, int(threads))
    # Every side gets the type that the library computes in.
    dtype = np.float64 if library == "lightgbm" else np.float32
    rows = np.random.default_rng(1).normal(size=(ROWS, FEATURES)).astype(dtype)
    rows = np.asfortranarray(rows) if side == "by-columns" else rows
    # Each call gets another row, as the CPU would learn the branches of a repeated one.
    turns = {1: cycle(np.ascontiguousarray(rows[:4096])[:, None]), ROWS: cycle([rows])}
    for first, second in map(str.split, sys.stdin):
        if first == "save":
            np.save(second, np.ravel(call(rows)) > 0)
            print(len(rows), flush=True)
        else:
            turn = turns[int(first)]
            print(median_seconds(lambda turn=turn: call(next(turn)), float(second)), flush=True)


if __name__ == "__main__":
    fit(*sys.argv[2:]) if sys.argv[1] == "fit" else serve(*sys.argv[1:])
