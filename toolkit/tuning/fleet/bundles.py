"""Turning what each kind of node measured into its part of the Result, and its tuned Bundle."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from toolkit import progress
from toolkit.backends import BACKENDS
from toolkit.deploy.references import slug
from toolkit.files import staged
from toolkit.hardware import Layout, Machine
from toolkit.results.noise import worst_noise
from toolkit.results.records import TunedNode, TuneResult
from toolkit.tuning.fleet.finalists import Finalist
from toolkit.tuning.fleet.node import NodeTiming
from toolkit.tuning.fleet.nodes import Node
from toolkit.tuning.results import rows_of
from toolkit.tuning.run import TuningRun
from toolkit.tuning.timing import Setting, Timing
from toolkit.tuning.tuned_bundle import save

# The folder within --output that holds a Bundle for each kind of node.
NODES_FOLDER = "nodes"


def save_for_fleet(
    run: TuningRun,
    result: TuneResult,
    nodes: Sequence[Node],
    finalists: Sequence[Finalist],
    output: Path | None,
) -> TuneResult:
    """Save this machine's Bundle and each node's, in `output` or else in the store."""
    if output is None:
        path = save(run.chosen.setting, result, None)
        tuned = [_tuned(own, run, result, finalists, None) for own in nodes]
    else:
        path, names = output, _folder_names(nodes)
        with staged(output.resolve()) as staging:
            save(run.chosen.setting, result, staging)
            tuned = [
                _tuned(own, run, result, finalists, staging / NODES_FOLDER / name)
                for own, name in zip(nodes, names, strict=True)
            ]
        tuned = [
            replace(own, path=own.path and output / own.path.relative_to(staging)) for own in tuned
        ]
    passed = all(own.passed for own in tuned if not own.error)
    return replace(result, path=path, nodes=tuple(tuned), passed=passed)


def _folder_names(nodes: Sequence[Node]) -> list[str]:
    names = [slug(own.kind.name) or "node" for own in nodes]
    return [name if names.count(name) == 1 else f"{name}.{at}" for at, name in enumerate(names)]


def _tuned(
    node: Node,
    run: TuningRun,
    local: TuneResult,
    finalists: Sequence[Finalist],
    output: Path | None,
) -> TunedNode:
    name = node.kind.name
    if node.report is None:
        return TunedNode(node=name, machine=node.machine, error=node.error)
    timings = [_timing(own, finalists) for own in node.report.timings]
    chosen = timings[[own.is_chosen for own in node.report.timings].index(True)]
    rows = rows_of([], {own.setting: own for own in timings}, chosen, run.goal)
    noise = worst_noise(own.noise for own in timings)
    warnings = tuple(filter(None, [noise.warning()]))
    for warning in warnings:
        progress.warn(f"On {name}: {warning}")
    on_node = replace(run, chosen=chosen)
    confirmed = chosen.setting.trial.confirmed
    # This is the Bundle's evidence, from which an image learns the CPU that it was tuned on.
    evidence = replace(
        local,
        machine=Machine.from_json(node.report.machine),
        passed=run.goal.max_p99_ms is None or run.goal.allows(chosen),
        inconclusive=confirmed is not None and confirmed.drop.high > local.max_drop,
        notes=(f"It was timed on {name}. Its accuracy was measured on {local.machine.name}.",),
        guarantee=on_node.guarantee(),
        chosen=next(row for row in rows if row.status == "chosen"),
        candidates=rows,
        contention=noise.contention,
        control=noise.control,
        warnings=warnings,
    )
    return TunedNode(
        node=name,
        machine=evidence.machine,
        path=save(chosen.setting, evidence, output),
        passed=evidence.passed,
        chosen=evidence.chosen,
        candidates=rows,
        warnings=warnings,
    )


def _timing(found: NodeTiming, finalists: Sequence[Finalist]) -> Timing:
    backend = BACKENDS[found.backend]
    trial = finalists[found.number].trials[backend]
    return Timing(
        Setting(trial, backend, Layout(found.instances, found.threads), found.batch),
        found.latency_ms,
        found.throughput,
        found.speedup,
        found.peak_rss_bytes,
        found.error,
        found.noise,
    )
