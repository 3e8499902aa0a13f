"""Detecting this machine, or reading a capture of another."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from toolkit.errors import SystemFault
from toolkit.hardware.machine import Machine
from toolkit.hardware.readers.instructions import emulated_cpu
from toolkit.hardware.readers.linux import read_linux
from toolkit.hardware.readers.trees import Folder


def detect(capture: str | os.PathLike[str] | None = None) -> Machine:
    """Describe this machine as the calling process may use it now, or the one in `capture`."""
    if capture is None:
        return _as_this_process_sees(read_live(Path("/")))
    from toolkit.hardware.readers.captures import read_capture

    return read_capture(os.fspath(capture))


def _as_this_process_sees(machine: Machine) -> Machine:
    if sys.platform != "linux" or (cpu := emulated_cpu(machine)) is None:
        return machine
    identity = ("vendor", "microarch", "model_name", "generation", "features")
    return replace(machine, **{name: getattr(cpu, name) for name in identity})


def read_live(root: Path) -> Machine:
    if not (root / "proc/cpuinfo").exists():
        from toolkit.hardware.readers.portable import read_portable

        return read_portable()
    get_affinity = getattr(os, "sched_getaffinity", lambda _: ())
    try:
        return read_linux(Folder(root), arch=os.uname().machine, affinity=get_affinity(0))
    except ValueError as error:
        raise SystemFault(
            f"Cannot read this machine's CPU: {error}.", "Check how /proc and /sys are mounted."
        ) from error
