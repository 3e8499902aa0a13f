"""TensorFlow with AMD's ZenDNN plugin, which it loads because the build's variables say so."""

from dataclasses import replace

from toolkit.backends import Activity, tensorflow
from toolkit.builds.catalog import Build
from toolkit.hardware import Machine


def unless_amd(machine: Machine) -> str | None:
    """Explain why ZenDNN gains nothing on a CPU that is not AMD's."""
    if machine.vendor == "AMD":
        return None
    return f"Its ZenDNN kernels are tuned for AMD's CPUs, and this one is {machine.vendor}'s."


BACKEND = replace(
    tensorflow.BACKEND,
    name="zentf",
    build=Build(
        name="zentf",
        packages=("zentf==2.21.0.0", *tensorflow.BACKEND.build.packages),
        purpose=lambda _: "AMD's ZenDNN plugin for TensorFlow; bench shows whether it wins.",
        env={
            "TF_ENABLE_ZENDNN_OPTS": "1",
            "TF_ENABLE_ONEDNN_OPTS": "0",
            "TF_CPP_MIN_LOG_LEVEL": "2",
        },
        arches=("x86_64",),
        x86_needs=("avx2",),
        pythons=">=3.11,<3.14",
        linux_only=True,
        needs_libgomp=True,
        pointless=unless_amd,
    ),
    activity=lambda session, inputs: Activity.of("ZenDNN", session.count("_Zen", inputs)),
    why_no_int8="ZenDNN has no int8 convolutions, and int8 is made as ONNX",
)
