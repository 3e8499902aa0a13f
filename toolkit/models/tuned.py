"""The settings of a tuned Bundle, adjusted to the Machine that it runs on."""

from dataclasses import dataclass
from typing import Any

from toolkit import progress
from toolkit.bundle import BundleInfo
from toolkit.files import value_digest
from toolkit.hardware import Machine, default_threads, plan_layout
from toolkit.hardware.identity import named_machine


@dataclass(frozen=True)
class TunedSettings:
    threads: int
    instances: int
    batch: int

    def threads_alone(self, machine: Machine) -> int:
        """Return the threads for one process that does the work of all the instances."""
        return min(self.threads * self.instances, default_threads(machine))


def machine_kind(machine: Machine) -> str:
    """Return a key that is equal for Machines on which the same timings can be expected."""
    shape = [machine.usable_cpus, sorted(len(group.cores) for group in machine.core_groups)]
    return value_digest([machine.model_name, machine.name, machine.features, shape])[:16]


def tuned_cpu(info: BundleInfo) -> Machine | None:
    """Return the CPU that a Bundle was tuned for, if its evidence says so."""
    evidence: dict[str, Any] = info.tuning.evidence if info.tuning else {}
    if evidence.get("timings_from_elsewhere"):
        return named_machine(str(evidence.get("target")))
    machine = evidence.get("machine")
    return Machine.from_json(machine) if isinstance(machine, dict) else None


def tuned_settings(info: BundleInfo, machine: Machine) -> TunedSettings | None:
    tuning = info.tuning
    if tuning is None:
        return None
    if tuning.machine_kind == machine_kind(machine):
        return TunedSettings(tuning.threads, tuning.instances, tuning.batch)
    widest = default_threads(machine)
    # An instance that was tuned to use every thread does so here too.
    threads = widest if tuning.is_widest else min(tuning.threads, widest)
    layout = plan_layout(machine, threads, 1 if tuning.goal == "latency" else "auto")
    progress.warn(
        f"The evidence for {info.name} is from elsewhere: {tuning.machine}. Its layout is refitted "
        f"to this machine as {layout.instances}x{layout.threads} (instances x threads)."
    )
    return TunedSettings(layout.threads, layout.instances, tuning.batch)
