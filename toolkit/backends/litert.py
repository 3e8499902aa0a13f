"""LiteRT, running a .tflite file.

A quantized input or output is float32 to the caller, so that such a file is used like any other.
"""

from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Backend, Settings, Tensors
from toolkit.builds.catalog import Build
from toolkit.bundle import Quantized
from toolkit.errors import InputError


class Port(NamedTuple):
    """An input or output of a .tflite file."""

    # The tensor's own name and index. A signature calls it by another name.
    tensor: str
    position: int
    dtype: Any
    # A free axis has the size -1.
    shape: tuple[int, ...]
    quantized: Quantized | None


def signature_of(interpreter: Any) -> str | None:
    """Return the name of the signature to call, or None for a file that has none."""
    names = list(interpreter.get_signature_list())
    if len(names) > 1 and "serving_default" not in names:
        raise InputError(
            f"The model has no signature serving_default, but {', '.join(names)}.",
            "Convert it again with only the one to run, as signature_keys.",
        )
    return "serving_default" if len(names) > 1 else next(iter(names), None)


def ports_of(interpreter: Any) -> tuple[dict[str, Port], dict[str, Port]]:
    """Return the inputs and the outputs, by their names in the signature if there is one."""
    if (signature := signature_of(interpreter)) is not None:
        runner = interpreter.get_signature_runner(signature)
        sides = [runner.get_input_details(), runner.get_output_details()]
    else:
        listed = interpreter.get_input_details(), interpreter.get_output_details()
        sides = [{own["name"]: own for own in side} for side in listed]
    inputs, outputs = ({name: _port(side[name]) for name in side} for side in sides)
    return inputs, outputs


def _port(details: Any) -> Port:
    (scale, zero_point), dtype = details["quantization"], np.dtype(details["dtype"])
    quantized = None
    if scale and dtype.name in ("int8", "uint8", "int16"):
        quantized = Quantized(dtype=dtype.name, scale=scale, zero_point=zero_point)
    shape = tuple(details["shape_signature"].tolist())
    return Port(details["name"], details["index"], dtype, shape, quantized)


class LitertSession:
    def __init__(self, model: Path, settings: Settings) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._interpreter = Interpreter(str(model), num_threads=settings.threads)
        self.inputs, self.outputs = ports_of(self._interpreter)
        signature = signature_of(self._interpreter)
        self._call = self._call_without_signature
        if signature is not None:
            self._call = self._interpreter.get_signature_runner(signature)

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        given = {
            name: port.quantized.to_integers(inputs[name]) if port.quantized else inputs[name]
            for name, port in self.inputs.items()
        }
        found = self._call(**given)
        # A fused LSTM would otherwise carry its state over to the next sample.
        self._interpreter.reset_all_variables()
        return {
            name: port.quantized.to_floats(found[name]) if port.quantized else found[name]
            for name, port in self.outputs.items()
        }

    def _call_without_signature(self, /, **inputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        interpreter = self._interpreter
        # Resizing and allocating do nothing while the shapes stay the same.
        for name, port in self.inputs.items():
            interpreter.resize_tensor_input(port.position, inputs[name].shape)
        interpreter.allocate_tensors()
        for name, port in self.inputs.items():
            interpreter.set_tensor(port.position, inputs[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(port.position) for name, port in self.outputs.items()}


BACKEND = Backend(
    name="litert",
    build=Build(
        name="litert",
        packages=("ai-edge-litert==2.4.1",),
        purpose=lambda _: "Runs .tflite files.",
        pythons=">=3.11,<3.15",
        pointless=lambda _: "It runs only .tflite files, and is installed when you give one.",
    ),
    format="tflite",
    variants=("float",),
    open=LitertSession,
    import_runtime=lambda: import_module("ai_edge_litert.interpreter"),
    carries_texts=False,
)
