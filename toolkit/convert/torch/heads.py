"""Loading a transformers model for a task, ready to be traced. This runs in the torch build."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from toolkit.tasks import Task
from toolkit.tasks.common.heads import Head


def use_timm(folders: Sequence[Path]) -> None:
    """Make timm and torchvision importable from these folders. Call it before transformers loads.

    timm needs only torchvision's Python code. PyPI's compiled operators are for the CUDA build of
    torch, and do not load beside the CPU build, so the modules that register them are left empty.
    """
    sys.path += map(str, folders)
    for name in ("torchvision._meta_registrations", "torchvision._autograd_registrations"):
        sys.modules[name] = ModuleType(name)


def load_model(checkpoint: Path, task: type[Task], model_format: str) -> Any:
    """Load a checkpoint in float32 with the task's head, and refuse it if weights are missing."""
    import torch
    import transformers

    assert task.head
    options = {"local_files_only": True, "trust_remote_code": False, "use_safetensors": True}
    # The fused attention operator is exported with guards against NaN that cost time.
    attention = {"attn_implementation": "eager"} if model_format == "onnx" else {}
    model, report = getattr(transformers, task.head.loader).from_pretrained(
        checkpoint, output_loading_info=True, dtype=torch.float32, **options, **attention
    )
    # transformers fills the weights that are missing with random numbers.
    optional = ("num_batches_tracked", *task.head.optional_weights)
    missing = [key for key in report["missing_keys"] if not any(part in key for part in optional)]
    if missing:
        raise ValueError(f"its weights lack {min(missing)}, so it is not trained for {task.name}.")
    if any(key.startswith("pooler.") for key in report["missing_keys"]):
        model.pooler = None
    return model.eval().requires_grad_(False)


def with_named_tensors(model: Any, head: Head, names: list[str], *, to_trace: bool) -> Any:
    """Wrap a model so that it takes its inputs by name, and returns the outputs in `names`.

    Inputs that are passed by position can reach the wrong parameters without any error.
    """
    import torch

    extra = (
        {"use_cache": False}
        if getattr(model.config, "is_encoder_decoder", False)
        and model.main_input_name == "input_ids"
        else {}
    )
    call: Callable[..., Any] = model
    if to_trace and hasattr(model, "classification_head") and extra:
        call = _traceable_bart_classifier(model)

    class Named(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        # The inputs are listed because torch.export cannot give dynamic shapes to **inputs.
        def forward(
            self,
            pixel_values: Any = None,
            input_ids: Any = None,
            attention_mask: Any = None,
            token_type_ids: Any = None,
            input_values: Any = None,
        ) -> dict[str, Any]:
            given = {
                "pixel_values": pixel_values,
                "input_ids": input_ids,
                "attention_mask": attention_mask,
                "token_type_ids": token_type_ids,
                "input_values": input_values,
            }
            outputs = call(**{k: v for k, v in given.items() if v is not None}, **extra)
            return {name: head.read_output(outputs, name) for name in names}

    return Named().eval()


def _traceable_bart_classifier(model: Any) -> Callable[..., Any]:
    """Return a traceable form of BART's classifier, which reads the last end-of-sequence token."""
    import torch

    def call(**inputs: Any) -> dict[str, Any]:
        states, ids = model.base_model(**inputs)[0], inputs["input_ids"]
        last = ((ids == model.config.eos_token_id) * torch.arange(ids.shape[1])).argmax(1)
        picked = states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))
        return {"logits": model.classification_head(picked.squeeze(1))}

    return call
