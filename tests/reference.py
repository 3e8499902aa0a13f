"""Hugging Face's own pipelines, as the reference, and comparing results with theirs."""

import json
import subprocess
import sys
import venv

import numpy as np
import pytest
from filelock import FileLock

from toolkit.models.sources.hub import download_pinned
from toolkit.models.sources.manifests import entries

# transformers 5 has no pipeline for questions. These stand in front of the torch build's packages.
TRANSFORMERS_4 = (
    "transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 sentence-transformers==5.1.2 "
    "scikit-learn scipy joblib threadpoolctl narwhals requests urllib3 charset_normalizer certifi "
    "idna cloudpickle seqeval"
)
SEARCH_CLIENTS = ("openai==3.76.1", "langchain-openai==1.8.11", "cohere==7.4.0")
CALLS = """
import json, sys
spec = json.load(open(sys.argv[1]))
import transformers
pipeline = transformers.pipeline(spec["task"], spec["model"], **spec["options"])
results = [pipeline(*arguments, **named) for arguments, named in spec["calls"]]
print(json.dumps(results, default=lambda value: value.tolist()))
"""


def install_beside(folder, packages):
    """Install `packages` without their dependencies, unless `folder` is there already."""
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_name(f"{folder.name}.partial")
            options = ["-q", "--no-deps", "--no-compile", "--upgrade", "--target", partial]
            subprocess.run(
                [sys.executable, "-m", "pip", "install", *options, *packages.split()], check=True
            )
            partial.rename(folder)
    return folder


def runner_with(packages, folder):
    python = folder / "bin/python"
    with FileLock(f"{folder}.lock"):
        if not (done := folder / "done").exists():
            venv.create(folder, symlinks=True)
            pip = sys.executable, "-m", "pip", "--python", python
            subprocess.run([*pip, "install", "-q", "--no-compile", *packages], check=True)
            done.touch()

    def run(script, *arguments):
        command = [python, "-I", "-c", script, *map(str, arguments)]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    return run


def checkpoint_of(name):
    entry = entries()[name]
    return download_pinned(entry.source, entry.revision, entry.files)


def call(*arguments, **named):
    return arguments, named


def pipeline_results(run_script, folder, task, model, calls, options):
    """What transformers' pipeline returns for each of the calls."""
    spec = {"task": task, "model": str(model), "calls": calls, "options": options}
    (folder / "calls.json").write_text(json.dumps(spec))
    return json.loads(run_script(CALLS, folder / "calls.json"))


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
