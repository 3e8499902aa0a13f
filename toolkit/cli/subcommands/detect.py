"""`toolkit detect`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from toolkit.cli.options import json_option
from toolkit.cli.output import print_fields, print_json

if TYPE_CHECKING:
    from toolkit.hardware import Machine


@click.command("detect")
@click.option(
    "--from",
    "capture",
    metavar="CAPTURE",
    help="Describe another machine. Give a file from --save, the text of /proc/cpuinfo or lscpu, "
    "a folder or .tar.gz with proc/ and sys/, or a name such as zen3 or genoa.",
)
@click.option(
    "--save", metavar="FILE", help="Also save the description, for use with --from and --target."
)
@json_option
def command(capture: str | None, save: str | None, as_json: bool) -> None:
    """Show the CPU's identity, features, topology and limits."""
    from toolkit import progress
    from toolkit.hardware import detect, save_machine

    machine = detect(capture)
    if save is not None:
        save_machine(machine, save)
        progress.note(f"Saved {save}")
    if as_json:
        print_json(machine.to_json())
    else:
        print_fields((name, str(value)) for name, value in _fields(machine) if value)


def _fields(machine: "Machine") -> Iterator[tuple[str, object]]:
    from toolkit.hardware import propose_layouts
    from toolkit.hardware.cpulist import format_list
    from toolkit.hardware.features import feature_families

    kinds = limits = ""
    if machine.physical_cores and (small := machine.efficiency_cores):
        kinds = f" ({machine.physical_cores - small} performance, {small} efficiency)"
    if machine.allowed_cpus and len(machine.allowed_cpus) != machine.logical_cpus:
        limits += f", limited to CPUs {format_list(machine.allowed_cpus)}"
    if machine.cpu_quota:
        limits += f", under a quota of {machine.cpu_quota:g}"
    threads = machine.threads_per_core

    yield "Model", machine.model_name
    yield "Vendor", machine.vendor
    yield "Architecture", machine.arch
    yield "Microarchitecture", machine.microarch or "unknown"
    yield "EPYC generation", machine.generation
    yield "Features", ", ".join(feature_families(machine)) or "none that matter to inference"
    yield "Sockets", machine.sockets
    yield "NUMA nodes", machine.numa_nodes
    yield "L3 groups", machine.l3_groups
    yield "Physical cores", machine.physical_cores and f"{machine.physical_cores}{kinds}"
    yield "SMT", threads and (f"{threads} threads per core" if threads > 1 else "off")
    yield "Logical CPUs", machine.logical_cpus
    yield "Usable CPUs", f"{machine.usable_cpus}{limits}" if machine.usable_cpus else "unknown"
    for name, size in (
        ("Memory", machine.memory_bytes),
        ("Memory limit", machine.memory_limit_bytes),
    ):
        yield name, size and (f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size >> 20} MiB")
    if machine.usable_cpus:
        shapes = (f"{layout.instances}x{layout.threads}" for layout in propose_layouts(machine))
        yield "Layouts", f"{', '.join(shapes)} (instances x threads)"
