import csv
import json
import os
import subprocess
import sys
from itertools import product

import pytest

import toolkit
from toolkit.cli.subcommands.bench import print_result
from toolkit.files import using_home
from toolkit.results.records import BenchResult, BenchRow, Percentiles
from toolkit.results.statistics import Estimate

COMMANDS = [
    "detect",
    "setup",
    "list",
    "get",
    "run",
    "bench",
    "eval",
    "tune",
    "exec",
    "dockerfile",
    "build",
    "serve",
    "kube",
    "init",
    "apply",
    "report",
    "compare",
    "clean",
]


def test_help_lists_every_command_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "toolkit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [
        line.split()[0] for line in done.stdout.split("Commands:\n")[1].splitlines()
    ] == COMMANDS
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert not imported & {"numpy", "pydantic", "rich", "onnx", "onnxruntime"}


def test_shared_options_come_under_headings(cli):
    own, *shared = cli("bench", "--help").out.split("\n\n")[3:]
    assert own.startswith("Options:") and "--batch" in own and "--cpuset" not in own
    assert any(part.startswith("Where to run:") and "--cpuset" in part for part in shared)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("bench resnet5", "resnet50"),
        ("bench resnet50 --backend torch,lit", "torch,litert"),
        ("serve resnet50 --variant fl", "float"),
    ],
)
def test_completion(typed, offered):
    words = {"COMP_WORDS": f"toolkit {typed}", "COMP_CWORD": str(len(typed.split()))}
    env = {**os.environ, **words, "_TOOLKIT_COMPLETE": "bash_complete"}
    command = [sys.executable, "-m", "toolkit"]
    assert subprocess.check_output(command, env=env, text=True).split() == [f"plain,{offered}"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["bnech"], "'bench'"),
        (["get", "model", "resnet5"], "Did you mean 'resnet50'"),
        (["get", "model"], "one MODEL"),
        (["get", "./absent.onnx"], "no file or folder"),
        (["get", "resnet50", "--variant", "int9"], "'int8'"),
        (["get", "resnet50", "--format", "onx"], "'onnx'"),
        (["get", "resnet50", "--target", "zen33"], "zen3"),
        (["get", "resnet50", "--calibration", "absent"], "--calibration"),
        (["get", "resnet50", "--shape", "x=1,2"], "NAME=1x3x224x224"),
        (["bench", "resnet50", "--duration", "30"], "with a unit"),
        (["bench", "resnet50", "--batch", "1,0"], "'0'"),
        (["eval", "resnet50", "--data", "absent"], "absent"),
        (["eval", "resnet50", "--data", ".", "--max-drop", "nan"], "--max-drop"),
        (["eval", "resnet50", "--data", ".", "--backend", "torch", "--variant", "int8"], "int8"),
        (["run", "resnet50", "absent.jpg"], "absent.jpg"),
        (["run", "resnet50", "a.jpg", "--output", "a.xls"], ".csv"),
        (["get", "resnet50", "--calibration", ""], "--calibration"),
        (["get", "resnet50", "--output", "a.tar.gz"], ".zip"),
        (["get", "resnet50", "--output", f"{__file__}/x"], "is a file"),
        (["bench"], "No MODEL"),
        (["list", "--task", "xyz"], "image-classification"),
    ],
)
def test_bad_usage_is_refused_before_any_download(cli, home, closed_port, arguments, phrase):
    cli(*arguments, env={"HF_ENDPOINT": f"http://127.0.0.1:{closed_port}"}).refused(2, phrase)


@pytest.mark.parametrize(
    "arguments", [["--debug", "get", "nothing"], ["get", "nothing", "--debug"]]
)
def test_debug_adds_a_traceback(cli, arguments):
    ran = cli(*arguments)
    assert (ran.code, "Traceback" in ran.err) == (2, True)


def test_list(cli):
    (model,) = cli("list", "--task", "sentiment-analysis", "--json").json["models"]
    assert model["name"] == "distilbert-sst2"
    made = ["int8", "pruned", "pruned-int8", "distilled", "distilled-int8"]
    assert model["variants"] == ["float", "bf16", *made]
    assert (model["formats"], model["license"]) == (["onnx", "torch", "tensorflow"], "apache-2.0")
    assert "resnet50" in cli("list").out


def test_get_says_what_and_why(cli, words):
    document = cli("get", "model", words.model, "--target", "zen3", "--json").json
    assert document["model_file"] == f"{document['path']}/model.onnx"
    assert (document["variant"], document["format"]) == ("int8", "onnx")
    assert document["size_bytes"] < words.model.stat().st_size
    printed = cli("get", words.model, "--target", "zen3").out
    assert all(phrase in printed for phrase in ("AVX2", "7 bits", "not measured"))


def test_bench_json_has_the_public_keys(cli, words):
    document = cli("bench", words.model, "--duration", "80ms", "--json").json
    assert document["runner"] == "process"
    assert document["machine"]["arch"] == toolkit.detect().arch
    assert document["winner"] in (0, 1, None)
    assert [row["variant"] for row in document["rows"]] == ["float", "int8"]
    keys = "model backend variant batch threads instances throughput peak_rss_bytes error"
    for row in document["rows"]:
        assert row.keys() >= set(keys.split())
        assert row["latency_ms"].keys() == {"p50", "p90", "p99", "mean"}
        assert row["speedup"].keys() == {"value", "low", "high"}


def test_the_widest_bench_table_fits_100_columns_with_every_figure_whole(capsys):
    settings = {
        "model": ("distilbert-sst2", "a-model-with-a-very-long-name-indeed"),
        "backend": ("onnxruntime", "torch-compile"),
        "variant": ("float", "int8"),
        "batch": (1, 256),
        "seq_len": (16, 512),
        "threads": (1, 96),
    }
    figures = {
        "latency_ms": Percentiles(1234.5, 2345.6, 34567.8),
        "throughput": 123456.7,
        "speedup": Estimate(12.3, 11.1, 13.5),
        "peak_rss_bytes": 345_000_000,
        "load_seconds": 123.4,
    }
    rows = [
        BenchRow(instances=12, **figures, **dict(zip(settings, values, strict=True)))
        for values in product(*settings.values())
    ]
    print_result(BenchResult(machine=toolkit.detect(), winner=None, rows=tuple(rows)))
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 100
    assert printed.count("12.3x (11.1-13.5)") == printed.count("34568") == len(rows)
    assert "a-model-with-a-very-long-name-indeed, 512 tokens, batch 256\n" in printed
    assert "No winner" in printed


def test_run_prints_top_classes_without_colour_in_a_pipe(cli, colour_bundle, colours):
    ran = cli("run", colour_bundle.path, colours.data / "green", "--top-k", 1)
    assert ran.out.count("%  green") == 6
    assert "\x1b" not in ran.out + ran.err


def test_users_text_stays_text(cli, text_bundle, tmp_path):
    texts = ["=SUM(A1)", "[bold]good[/bold] \x1b[31m", 'a "film",\nbad']
    printed = cli("run", text_bundle.path, *texts).out
    assert "[bold]good[/bold] \\x1b[31m" in printed
    for name in ("out.csv", "out.jsonl"):
        assert cli("run", text_bundle.path, *texts, "--output", tmp_path / name).code == 0
    with (tmp_path / "out.csv").open(newline="") as stream:
        assert [row["input"] for row in csv.DictReader(stream)] == ["'=SUM(A1)", *texts[1:]]
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["input"] for line in lines] == texts


def test_clean_deletes_only_its_own_and_not_under_another_process(cli, words, home):
    path = toolkit.get(words.model, variant="float").path
    (home / "mine.txt").write_text("keep")
    assert cli("clean", "--dry-run", "--json").json["size_bytes"] > words.model.stat().st_size
    assert cli("clean", "--builds").code == 0
    with using_home():
        cli("clean").refused(3, "Another toolkit process")
    assert path.exists()
    assert "Freed" in cli("clean").out
    assert sorted(item.name for item in home.iterdir()) == ["locks", "mine.txt"]
