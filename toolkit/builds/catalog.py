"""The framework builds that toolkit knows: packages, settings, and the Machines that they suit."""

import platform
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from toolkit.hardware import Machine
from toolkit.hardware.features import int8_kernels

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


@dataclass(frozen=True)
class CpuWheel:
    """A package whose plain Linux release is a CUDA build, and the index of its CPU build."""

    requirement: str
    index: str


@dataclass(frozen=True)
class Switch:
    """A variable whose best value is found by timing. The first value counts until then."""

    variable: str
    values: tuple[str, ...]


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
    linux_only: bool = False
    cpu_wheel: CpuWheel | None = None
    # The packages on Arm, where they have other names.
    on_arm: tuple[str, ...] | None = None
    # Sets of versions that will do in the user's own environment, where the pins are too strict.
    accepts: tuple[tuple[str, ...], ...] = ()
    # Why it would run on a CPU and gain nothing. Then it is installed only when it is named.
    pointless: Callable[[Machine], str | None] = lambda _: None
    switch: Switch | None = None
    # Whether NumPy's own thread pool does the work.
    computes_in_numpy: bool = False

    def pins(self, arch: str = platform.machine()) -> tuple[str, ...]:
        return self.on_arm if self.on_arm and arch in ("aarch64", "arm64") else self.packages

    def runtime(
        self, system: str = sys.platform, arch: str = platform.machine()
    ) -> tuple[str, ...]:
        """What it takes to run a model."""
        plain = self.cpu_wheel.requirement if self.cpu_wheel and system == "linux" else None
        return tuple(f"{pin}+cpu" if pin == plain else pin for pin in self.pins(arch))

    def requirements(self, arch: str = platform.machine()) -> tuple[str, ...]:
        """Everything that goes into this build's environment."""
        return (*self.runtime(arch=arch), *self.tools, *WORKER_PACKAGES)

    def unsuited(self, machine: Machine) -> str | None:
        """Why this build cannot run on `machine`, or None if it can."""
        if machine.arch not in self.arches:
            whose = "It is for AMD's x86 CPUs, and" if len(self.arches) == 1 else "It"
            return f"{whose} has no wheels for {machine.arch}."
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


def _not_amd(machine: Machine) -> str | None:
    if machine.vendor == "AMD":
        return None
    return f"Its ZenDNN kernels are tuned for AMD's CPUs, and this one is {machine.vendor}'s."


def _zentorch_pointless(machine: Machine) -> str | None:
    if machine.vendor == "AMD" and "avx512f" not in machine:
        return "It adds nothing without AVX-512, which came with Zen 4: here it is torch-compile."
    return _not_amd(machine)


_TORCH_WHEEL = CpuWheel("torch==2.13.0", "https://download.pytorch.org/whl/cpu")
_ONNX_TOOLS = ("onnx==1.24.0", "onnx-ir==1.2.0")
_TENSORFLOW = "tensorflow-cpu==2.21.0"
_QUIET_TENSORFLOW = {"TF_CPP_MIN_LOG_LEVEL": "2"}

BUILDS = {
    build.name: build
    for build in (
        Build(
            "onnxruntime",
            ("onnxruntime==1.32.0",),
            _onnxruntime_purpose,
            tools=_ONNX_TOOLS,
            env={"ORT_DISABLE_TELEMETRY": "1"},
            accepts=(("onnxruntime>=1.23", "onnx>=1.18", "onnx-ir>=1.2"),),
        ),
        Build(
            "torch",
            ("torch==2.13.0",),
            _torch_purpose,
            tools=("transformers==5.27.1", "onnx==1.24.0", "onnxscript==0.7.2", "onnx-ir==1.2.0"),
            env={"TORCHINDUCTOR_FREEZING": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
            pythons=">=3.11,<3.15",
            cpu_wheel=_TORCH_WHEEL,
        ),
        Build("openvino", ("openvino==2026.5.1",), _openvino_purpose, pythons=">=3.11,<3.15"),
        Build(
            "tensorflow",
            (_TENSORFLOW,),
            lambda _: "Reads and runs TensorFlow and Keras models; timing turns oneDNN on or off.",
            tools=("tf2onnx==1.17.0", *_ONNX_TOOLS),
            env={"TF_ENABLE_ZENDNN_OPTS": "0", "KERAS_BACKEND": "tensorflow", **_QUIET_TENSORFLOW},
            x86_needs=("avx",),
            pythons=">=3.11,<3.14",
            on_arm=("tensorflow==2.21.0",),
            accepts=tuple(
                (f"{name}>=2.21", "tf2onnx>=1.17") for name in ("tensorflow-cpu", "tensorflow")
            ),
            switch=Switch("TF_ENABLE_ONEDNN_OPTS", ("1", "0")),
        ),
        Build(
            "zentf",
            ("zentf==2.21.0.0", _TENSORFLOW),
            lambda _: "AMD's ZenDNN plugin for TensorFlow; bench shows whether it wins.",
            env={"TF_ENABLE_ZENDNN_OPTS": "1", "TF_ENABLE_ONEDNN_OPTS": "0", **_QUIET_TENSORFLOW},
            arches=("x86_64",),
            x86_needs=("avx2",),
            pythons=">=3.11,<3.14",
            linux_only=True,
            pointless=_not_amd,
        ),
        Build(
            "zentorch",
            ("zentorch==2.13.0.2", _TORCH_WHEEL.requirement),
            lambda _: "AMD's ZenDNN plugin for torch.compile, with AVX-512 kernels for this CPU.",
            env={"TORCHINDUCTOR_FREEZING": "1", "ZENDNNL_MATMUL_ALGO": "1"},
            arches=("x86_64",),
            x86_needs=("avx2",),
            pythons=">=3.11,<3.15",
            linux_only=True,
            cpu_wheel=_TORCH_WHEEL,
            pointless=_zentorch_pointless,
        ),
        Build(
            "sklearn",
            ("scikit-learn==1.9.1", "skops==0.16.0", "pandas==3.1.2"),
            lambda _: "Reads, runs and converts scikit-learn estimators.",
            tools=("skl2onnx==1.20.0", "ndonnx==0.23.1", "onnx==1.24.0", "onnxruntime==1.32.0"),
            pythons=">=3.11,<3.15",
            accepts=(
                ("scikit-learn>=1.6", "skops>=0.11", "pandas>=2", "skl2onnx>=1.19", "ndonnx"),
            ),
            computes_in_numpy=True,
        ),
        Build(
            "numpy",
            ("onnx==1.24.0",),
            lambda _: "Runs an ONNX graph on NumPy, which can win on very small models.",
            accepts=(("onnx>=1.18",),),
            computes_in_numpy=True,
        ),
    )
}
