"""Calling llama.cpp's converter and its quantizer, with an importance matrix if there is text."""

import ctypes
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.engines.llama_cpp import BACKEND, GGUF_FILE, import_llama_cpp, read_header
from toolkit.builds.compiling import source_tools
from toolkit.convert.engines.conversion import Conversion, Converter, Weights
from toolkit.data.tables import in_chunks
from toolkit.hardware import default_threads, detect

_RECIPES = {
    "Q8_0": Weights("int8"),
    "Q4_K_M": Weights("int4", wider="sensitive"),
    "IQ4_NL": Weights("int4", wider="output"),
    "Q4_0": Weights("int4", wider="nothing"),
}
_WINDOW_TOKENS, _MAX_WINDOWS = 512, 16


def _convert(job: Conversion) -> None:
    (tools,), is_float = job.tools, job.weights.variant == "float"
    job.folder.mkdir()
    _prepare_weights(job)
    whole = job.folder / GGUF_FILE if is_float else job.scratch / GGUF_FILE
    script = tools / "convert_hf_to_gguf.py", job.checkpoint, "--outtype=f32", f"--outfile={whole}"
    job.run_python(script, [tools, *sys.path])
    if is_float:
        return
    llama = import_llama_cpp()
    name = next(
        k for k, v in _RECIPES.items() if v == Weights(job.weights.variant, None, job.weights.wider)
    )
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{name}")
    parameters.nthread = default_threads(detect())
    matrix = _importance_matrix(job, whole) if job.weights.calibration else {}
    if matrix:
        entries = [
            (key.encode(), own.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), len(own))
            for key, own in matrix.items()
        ]
        # An empty entry ends the array.
        parameters.imatrix = (llama.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    paths = bytes(whole), bytes(job.folder / GGUF_FILE)
    if llama.llama_model_quantize(*paths, ctypes.byref(parameters)):
        raise RuntimeError(f"llama.cpp failed to write {name}. The disk may be full.")


def _prepare_weights(job: Conversion) -> None:
    """Write the weights anew for the two models that llama.cpp would refuse or compute wrongly."""
    config = job.model.config
    if getattr(config, "scale_decoder_outputs", False):
        # The first T5 scales what enters its output layer, and llama.cpp leaves that out.
        job.model.decoder.final_layer_norm.weight.mul_(config.d_model**-0.5)
    elif config.model_type != "gpt2":
        return
    # GPT-2's own files also hold attention masks, which transformers does not write.
    job.model.save_pretrained(saved := job.scratch / "saved")
    for link in list(job.checkpoint.glob("*.safetensors*")):
        link.unlink()
    for file in saved.glob("*.safetensors*"):
        file.rename(job.checkpoint / file.name)


def _importance_matrix(job: Conversion, file: Path) -> dict[str, NDArray[np.float32]]:
    """Return the mean square of each input of each linear layer, by its weights' name in GGUF."""
    import torch
    from transformers.pytorch_utils import Conv1D

    sys.path.insert(0, str(job.tools[0] / "gguf-py"))
    import gguf

    metadata = read_header(file).metadata()
    name = metadata["general.architecture"]
    architecture = next(key for key, own in gguf.MODEL_ARCH_NAMES.items() if own == name)
    names = gguf.get_tensor_name_map(architecture, int(metadata[f"{name}.block_count"]))
    sums: dict[str, Any] = {}

    def add(key: str, _: object, inputs: tuple[Any, ...]) -> None:
        sums[key] = sums.get(key, 0) + inputs[0].flatten(0, -2).square().sum(0)

    for path, module in job.model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and (key := names.get_name(path)):
            module.register_forward_pre_hook(partial(add, f"{key}.weight"))
    ids = job.tokenizer(job.weights.calibration, add_special_tokens=False).input_ids
    windows = list(in_chunks(ids, _WINDOW_TOKENS))
    windows = windows[:: -(-len(windows) // _MAX_WINDOWS)]
    for window in windows:
        # The output layer keeps more bits anyway, so it is not run.
        job.model.base_model(torch.tensor([window]), use_cache=False)
    return {key: (own / sum(map(len, windows))).numpy() for key, own in sums.items()}


CONVERTER = Converter(
    _convert,
    _RECIPES,
    defaults=("Q8_0", "IQ4_NL"),
    tools=lambda: [source_tools(BACKEND.build)],
    takes_calibration=lambda kind, _, variant: (kind, variant) == ("decoder", "int4"),
)
