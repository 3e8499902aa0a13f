"""What a build is: packages, settings, and the Machines that it suits.

Each build is declared in the module of the backend that uses it. Installed environments are keyed
by `Build.requirements`, so changing a package, or their order, makes every user reinstall.
"""

import platform
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from toolkit.hardware import Machine

# What toolkit's own code needs in a build's environment.
WORKER_PACKAGES = (
    "archspec>=0.2.5",
    "charset-normalizer>=3.4",
    "filelock>=3.16",
    "numpy>=1.26",  # zentf holds it there
    "packaging>=24",
    "pillow>=11",
    "platformdirs>=4",
    "psutil>=6",
    "py-cpuinfo>=9",
    "pydantic>=2.9",
    "tokenizers>=0.22,<1",
)
# What a build needs to make or change ONNX graphs.
ONNX_TOOLS = ("onnx==1.24.0", "onnx-ir==1.2.0")


@dataclass(frozen=True)
class CpuWheel:
    """A package whose plain Linux release is a CUDA build, and the index of its CPU build."""

    requirement: str
    index: str


@dataclass(frozen=True)
class Compiled:
    """A package that has no wheels, and is compiled with CMake for the CPU that will run it."""

    requirement: str
    cmake_options: Callable[[Machine], Mapping[str, str]]
    # The CPU flags that the result needs wherever it runs, if it was compiled for a CPU with them.
    cpu_flags: tuple[str, ...]
    # Code for CMake to run at the start of each named project.
    cmake_includes: Mapping[str, str] = field(default_factory=dict)
    # The paths in its source of scripts that its wheel lacks.
    tools: tuple[str, ...] = ()


@dataclass(frozen=True)
class Switch:
    """An environment variable whose best value is found by timing. The default is the first."""

    variable: str
    values: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Build:
    """A set of framework packages that are installed together in one environment."""

    name: str
    # The pip requirements for running a model, with the framework first.
    packages: tuple[str, ...]
    # One sentence for `toolkit setup` on what the build is good for on a CPU.
    purpose: Callable[[Machine], str]
    # The pip requirements for making models, which an image leaves out.
    tools: tuple[str, ...] = ()
    # The environment variables that its workers get.
    env: Mapping[str, str] = field(default_factory=dict)
    arches: tuple[str, ...] = ("x86_64", "aarch64")
    # Each of these flags must be present on x86.
    x86_needs: tuple[str, ...] = ("sse4_2",)
    pythons: str = ">=3.11"
    linux_only: bool = False
    cpu_wheel: CpuWheel | None = None
    # The packages on Arm, where they have other names.
    on_arm: tuple[str, ...] | None = None
    # Looser sets of requirements. If the user's own environment meets one, it is used.
    accepts: tuple[tuple[str, ...], ...] = ()
    # Says why it would gain nothing on a CPU. There it is installed only if the user names it.
    pointless: Callable[[Machine], str | None] = lambda _: None
    switch: Switch | None = None
    # Whether NumPy's own thread pool does the work.
    computes_in_numpy: bool = False
    # Whether `setup` leaves it out unless it is named, since few models need it.
    is_on_demand: bool = False
    # Whether its wheels use the system's OpenMP library, which an image must then have.
    needs_libgomp: bool = False
    # The one of `packages` that must be compiled, if there is one.
    compiled: Compiled | None = None

    def __post_init__(self) -> None:
        if isinstance(self.packages, str) or not self.packages:
            raise ValueError(f"the {self.name} build's packages must be a tuple of one or more")

    def pins(self, arch: str = platform.machine()) -> tuple[str, ...]:
        return self.on_arm if self.on_arm and arch in ("aarch64", "arm64") else self.packages

    def runtime(
        self, system: str = sys.platform, arch: str = platform.machine()
    ) -> tuple[str, ...]:
        """Return the requirements for running a model, with the CPU wheel where there is one."""
        plain = self.cpu_wheel.requirement if self.cpu_wheel and system == "linux" else None
        return tuple(f"{pin}+cpu" if pin == plain else pin for pin in self.pins(arch))

    def requirements(self, arch: str = platform.machine()) -> tuple[str, ...]:
        """Return everything that goes into this build's environment."""
        return (*self.runtime(arch=arch), *self.tools, *WORKER_PACKAGES)

    def needed_flags(self, target: Machine) -> tuple[str, ...]:
        """Return the flags that a CPU must have to run this build, as it is made for `target`."""
        compiled = self.compiled.cpu_flags if self.compiled else ()
        always = self.x86_needs if target.arch == "x86_64" else ()
        return tuple(dict.fromkeys((*always, *(flag for flag in compiled if flag in target))))

    def unsuited(self, machine: Machine) -> str | None:
        """Explain why this build cannot run on `machine`, or return None if it can."""
        if machine.arch not in self.arches:
            return f"It has no wheels for {machine.arch}."
        missing = [flag for flag in self.x86_needs if flag not in machine]
        if machine.arch == "x86_64" and missing:
            return f"Its wheels need {', '.join(missing)}, which this CPU lacks."
        return None
