"""`--kube` against a stand-in for the cluster. tests/deploy/cluster uses a real one."""

import json

import pytest

import toolkit
from toolkit.data import Columns
from toolkit.deploy import fleet
from toolkit.errors import InputError
from toolkit.execution.cluster import TYPE_LABEL, JobOutcome, NodeKind
from toolkit.hardware import Machine
from toolkit.results.records import BenchResult, BenchRow, EvalResult, EvalRow
from toolkit.results.statistics import Estimate

MACHINE = Machine(arch="x86_64", physical_cores=4)
NAMES = {"model": "net", "backend": "onnxruntime", "variant": "int8"}
KUBE = {"kube": True, "image": "localhost/own:1"}


@pytest.fixture
def cluster(monkeypatch):
    class Cluster:
        """Ends the Job on each kind of node as `outcomes` says, and keeps the Jobs' `arguments`."""

        def __init__(self, namespace):
            pass

        def close(self):
            pass

        def kinds(self):
            return [NodeKind(name, {TYPE_LABEL: name}) for name in self.outcomes]

        def is_shared(self, claim):
            return True

        def run(self, jobs, timeout, in_turn):
            for job in jobs.values():
                Cluster.arguments = job["spec"]["template"]["spec"]["containers"][0]["args"]
            return dict(zip(jobs, self.outcomes.values(), strict=True))

    monkeypatch.setattr(fleet, "Cluster", Cluster)
    return Cluster


def logged(result):
    return JobOutcome(f"Timing ...\n{json.dumps({'schema': 1, **result.to_json()})}\nDone\n")


def timed(rate):
    row = BenchRow(**NAMES, batch=1, threads=2, throughput=rate, round_throughputs=(rate,) * 8)
    return logged(BenchResult(machine=MACHINE, winner=0, rows=(row,)))


def test_bench_compares_and_prices_the_nodes_and_lists_failures(cluster):
    cluster.outcomes = {
        "small": timed(100),
        "large": timed(200),
        "full": JobOutcome(fault="It cannot be scheduled."),
        "mute": JobOutcome("Hello"),
    }
    result = toolkit.bench(**KUBE, batch=[1, 4], profile=True, price={"large": 3.6})
    small, large, full, mute = result.rows
    assert cluster.arguments[5:] == ["--profile", "--batch=1,4", "--timeout=120.000000s"]
    assert (result.winner, list(result.machines)) == (1, ["small", "large"])
    assert (small.speedup.value, large.speedup.value) == (1, pytest.approx(2))
    assert (small.cost_per_million, large.cost_per_million) == (None, pytest.approx(2.5))
    assert (full.node, full.error) == ("full", "It cannot be scheduled.")
    assert "holds no Result" in mute.error


@pytest.mark.parametrize(("max_drop", "passed"), [(1, False), (2, True)])
def test_eval_reads_from_the_volume_and_gates_on_every_node(cluster, max_drop, passed):
    def scored(drop):
        row = EvalRow(**NAMES, value=90, low=88, high=92, drop=Estimate(drop, 0, 3))
        ungated = {"max_drop": None, "passed": None, "baseline": None}
        return logged(EvalResult(machine=MACHINE, data="", rows=(row,), expected=(1,), **ungated))

    cluster.outcomes = {"small": scored(0.5), "large": scored(1.5)}
    options = {"data_volume": "sets:$(A)", "baseline": "float", "columns": Columns(label="y")}
    result = toolkit.evaluate(None, "dev.csv", max_drop=max_drop, **options, **KUBE)
    assert cluster.arguments[5:] == [
        "--data=/mnt/data/$$(A)/dev.csv",
        "--baseline=/mnt/data/float",
        "--label-column=y",
    ]
    assert (result.passed, result.expected) == (passed, (1,))


@pytest.mark.parametrize("option", [{"calibration": "photos"}, {"numa_node": 0}, {"features": 5}])
def test_an_option_that_cannot_reach_a_job_is_refused(cluster, option):
    with pytest.raises(InputError, match="does not go with --kube"):
        toolkit.bench(**KUBE, **option)
