"""Hugging Face's own pipelines, as the reference, and comparing results with theirs."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from toolkit.models.sources.hub import download_pinned
from toolkit.models.sources.manifests import entries

# transformers 5 has no pipeline for questions. These stand in front of the torch build's packages.
OLDER = (
    "transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 sentence-transformers==5.1.2 "
    "scikit-learn scipy joblib threadpoolctl narwhals requests urllib3 charset_normalizer certifi "
    "idna cloudpickle seqeval"
)
CALLS = """
import json, sys
spec = json.load(open(sys.argv[1]))
sys.path[:0] = spec["path"]
import transformers
made = transformers.pipeline(spec["task"], spec["model"], **spec["options"])
results = [made(*arguments, **named) for arguments, named in spec["calls"]]
print(json.dumps(results, default=lambda value: value.tolist()))
"""


def install_beside(folder, packages):
    if not folder.exists():
        spare = folder.with_name(f"{folder.name}.{os.getpid()}.partial")
        options = ["-q", "--no-deps", "--no-compile", "--upgrade", "--target", spare]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, *packages.split()], check=True
        )
        with contextlib.suppress(OSError):
            spare.rename(folder)
    return folder


def checkpoint_of(name):
    entry = entries()[name]
    return download_pinned(entry.source, entry.revision, entry.files)


def call(*arguments, **named):
    return arguments, named


def their_results(in_torch, folder, task, model, calls, older=None, **options):
    path = [str(older)] if older else []
    spec = {"task": task, "model": str(model), "calls": calls, "path": path, "options": options}
    (folder / "calls.json").write_text(json.dumps(spec))
    return json.loads(in_torch(CALLS, folder / "calls.json"))


def assert_alike(ours, theirs, where="", tolerance=1e-4):
    """The same shape, keys, texts and whole numbers, and nearly the same other numbers."""
    assert type(ours) is type(theirs), where
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_alike(ours[key], theirs[key], f"{where}/{key}", tolerance)
    elif isinstance(theirs, list) and theirs and isinstance(theirs[0], float):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0, err_msg=where)
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_alike(*pair, f"{where}/{index}", tolerance)
    else:
        assert ours == (pytest.approx(theirs, abs=tolerance) if type(ours) is float else theirs), (
            where
        )
