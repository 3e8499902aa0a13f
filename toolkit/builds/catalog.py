"""The framework builds that toolkit knows: packages, settings, and the Machines that they suit."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from toolkit.hardware import Machine

# What toolkit's own code needs in a build's environment.
WORKER_PACKAGES = (
    "archspec>=0.2.5",
    "filelock>=3.16",
    "numpy>=2",
    "packaging>=24",
    "pillow>=11",
    "platformdirs>=4",
    "psutil>=6",
    "py-cpuinfo>=9",
    "pydantic>=2.9",
    "tokenizers>=0.22,<1",
)

# The best integer instructions first: the flag, and what people call it.
_INT8_KERNELS = (
    ("amx_int8", "AMX"),
    ("avx512_vnni", "AVX-512 VNNI"),
    ("avx_vnni", "AVX-VNNI"),
    ("avx512bw", "AVX-512"),
    ("avx2", "AVX2"),
    ("i8mm", "i8mm"),
    ("asimddp", "dotprod"),
)


def int8_kernels(machine: Machine) -> str | None:
    """The instructions that make int8 faster than float on this CPU, if it has any."""
    return next((name for flag, name in _INT8_KERNELS if flag in machine), None)


@dataclass(frozen=True)
class CpuWheel:
    """A package whose plain Linux release is a CUDA build, and the index of its CPU build."""

    requirement: str
    index: str


@dataclass(frozen=True)
class Build:
    name: str
    packages: tuple[str, ...]
    purpose: Callable[[Machine], str]
    # What it takes to make models, which an image does without.
    tools: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    arches: tuple[str, ...] = ("x86_64", "aarch64")
    # Each of these flags must be present on x86.
    x86_needs: tuple[str, ...] = ("sse4_2",)
    pythons: str = ">=3.11"
    cpu_wheel: CpuWheel | None = None
    # Versions that will do in the user's own environment, where they are looser than the pins.
    accepts: tuple[str, ...] | None = None

    def runtime(self, platform: str = sys.platform) -> tuple[str, ...]:
        """What it takes to run a model."""
        plain = self.cpu_wheel.requirement if self.cpu_wheel and platform == "linux" else None
        return tuple(f"{pin}+cpu" if pin == plain else pin for pin in self.packages)

    def requirements(self) -> tuple[str, ...]:
        """Everything that goes into this build's environment."""
        return (*self.runtime(), *self.tools, *WORKER_PACKAGES)

    def unsuited(self, machine: Machine) -> str | None:
        """Why this build cannot run on `machine`, or None if it can."""
        if machine.arch not in self.arches:
            return f"It has no wheels for {machine.arch}."
        missing = [flag for flag in self.x86_needs if flag not in machine]
        if machine.arch == "x86_64" and missing:
            return f"Its wheels need {', '.join(missing)}, which this CPU lacks."
        return None


def _onnxruntime_purpose(machine: Machine) -> str:
    kernels = int8_kernels(machine)
    detail = f"its int8 kernels use {kernels}" if kernels else "this CPU has no fast int8"
    return f"The default runtime; {detail}."


def _torch_purpose(_: Machine) -> str:
    return "The CPU wheel, without CUDA: it exports models, and runs them eager and compiled."


def _openvino_purpose(machine: Machine) -> str:
    if machine.vendor == "Intel":
        return f"Intel's own runtime, with {int8_kernels(machine) or 'SSE'} kernels for this CPU."
    return "Made for Intel, but it runs on this CPU and wins on some models; bench decides."


BUILDS = {
    build.name: build
    for build in (
        Build(
            "onnxruntime",
            ("onnxruntime==1.32.0",),
            _onnxruntime_purpose,
            tools=("onnx==1.24.0",),
            env={"ORT_DISABLE_TELEMETRY": "1"},
            accepts=("onnxruntime>=1.23", "onnx>=1.18"),
        ),
        Build(
            "torch",
            ("torch==2.13.0",),
            _torch_purpose,
            tools=("transformers==5.27.1", "onnx==1.24.0", "onnxscript==0.7.2", "onnx-ir==1.2.0"),
            env={"TORCHINDUCTOR_FREEZING": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
            pythons=">=3.11,<3.15",
            cpu_wheel=CpuWheel("torch==2.13.0", "https://download.pytorch.org/whl/cpu"),
        ),
        Build("openvino", ("openvino==2026.5.1",), _openvino_purpose, pythons=">=3.11,<3.15"),
    )
}
