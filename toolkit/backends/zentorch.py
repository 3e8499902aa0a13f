"""PyTorch, compiled with AMD's ZenDNN plugin."""

from dataclasses import replace
from pathlib import Path

from toolkit.backends import Activity, Settings, Tensors, torch_compile, zentf
from toolkit.backends.torch import TorchSession
from toolkit.hardware import Machine


def _import_zentorch() -> None:
    import torch  # noqa: F401
    import zentorch  # noqa: F401  (importing it registers the compiler)


def _open_session(model: Path, settings: Settings) -> TorchSession:
    _import_zentorch()
    return torch_compile.open_compiled(model, settings, "zentorch")


def _operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    return _open_session(model, settings).operator_seconds(inputs, calls)


def _activity(session: TorchSession, inputs: Tensors) -> Activity:
    def is_zendnn(event: object) -> bool:
        return str(getattr(event, "name", "")).startswith("zentorch::")

    events = session.profile(inputs, 1).events()
    return Activity.of("ZenDNN", sum(is_zendnn(e) and not is_zendnn(e.cpu_parent) for e in events))


def _pointless(machine: Machine) -> str | None:
    if machine.vendor == "AMD" and "avx512f" not in machine:
        return "It adds nothing without AVX-512, which came with Zen 4: here it is torch-compile."
    return zentf.unless_amd(machine)


_TORCH_BUILD = torch_compile.BACKEND.build

BACKEND = replace(
    torch_compile.BACKEND,
    name="zentorch",
    build=replace(
        _TORCH_BUILD,
        name="zentorch",
        packages=("zentorch==2.13.0.2", *_TORCH_BUILD.packages),
        purpose=lambda _: (
            "AMD's ZenDNN plugin for torch.compile, with AVX-512 kernels for this CPU."
        ),
        tools=(),
        env={"TORCHINDUCTOR_FREEZING": "1", "ZENDNNL_MATMUL_ALGO": "1"},
        arches=("x86_64",),
        x86_needs=("avx2",),
        linux_only=True,
        pointless=_pointless,
    ),
    open=_open_session,
    import_runtime=_import_zentorch,
    operator_seconds=_operator_seconds,
    activity=_activity,
    is_set_at_import=True,
    why_no_int8=zentf.BACKEND.why_no_int8,
)
