"""A saved Result is read back into the records that wrote it."""

import json
import math

import pytest

from tests.released.test_stored import assert_holds
from toolkit.errors import InputError
from toolkit.hardware import Machine
from toolkit.results.records import BenchResult, BenchRow, EvalResult, EvalRow
from toolkit.results.saved import read_result

MACHINE = Machine(arch="x86_64")


@pytest.mark.parametrize("kind", ["bench", "eval", "tune"])
def test_a_released_result_is_read_whole(shared, kind):
    file = shared / "released" / "a46c848" / "results" / f"{kind}.json"
    saved = read_result(file)
    written = {"schema": 1, "command": list(saved.command), **saved.result.to_json()}
    assert saved.kind == kind
    assert_holds(written, json.loads(file.read_text()))


def test_a_failed_row_of_eval_has_no_value():
    failed = EvalRow(model="", backend="", variant="", node="large", error="It crashed.")
    result = EvalResult(
        machine=MACHINE,
        data="rows.csv",
        max_drop=None,
        passed=None,
        baseline=None,
        rows=(failed,),
        expected=(),
    )
    assert result.to_json()["rows"][0]["value"] is None
    (row,) = read_result(result).rows
    assert math.isnan(row.value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("batch", 0),
        ("throughput", -1),
        ("samples_ms", [1, "fast"]),
        ("speedup", {"value": math.inf, "low": 1, "high": 1}),
        ("control", {"value": 0, "low": 0, "high": 1}),
    ],
)
def test_a_damaged_figure_is_refused_by_name(tmp_path, key, value):
    row = BenchRow(model="net", backend="onnxruntime", variant="float", batch=1)
    document = {"schema": 1, **BenchResult(machine=MACHINE, winner=None, rows=(row,)).to_json()}
    document["rows"][0][key] = value
    (tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"rows.0.{key}"):
        read_result(tmp_path / "a.json")
