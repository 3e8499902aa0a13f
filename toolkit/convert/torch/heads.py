"""A transformers model for a task, as a module with named tensors. This runs in the torch build."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolkit.tasks import Task


def load_model(checkpoint: Path, task: type[Task], model_format: str) -> Any:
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
    if missing := [key for key in report["missing_keys"] if not any(o in key for o in optional)]:
        raise ValueError(f"its weights lack {min(missing)}, so it is not trained for {task.name}.")
    return model.eval().requires_grad_(False)


def with_named_tensors(model: Any, names: list[str], *, to_trace: bool) -> Any:
    """By position, inputs can reach the wrong parameters without any error."""
    import torch

    extra = {"use_cache": False} if model.config.is_encoder_decoder else {}
    call: Callable[..., Any] = model
    if to_trace and hasattr(model, "classification_head") and extra:
        call = _at_last_end(model)

    class Named(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        # Spelt out, as torch.export cannot give free dimensions to **inputs.
        def forward(
            self,
            pixel_values: Any = None,
            input_ids: Any = None,
            attention_mask: Any = None,
            token_type_ids: Any = None,
        ) -> dict[str, Any]:
            given = {
                "pixel_values": pixel_values,
                "input_ids": input_ids,
                "attention_mask": attention_mask,
                "token_type_ids": token_type_ids,
            }
            outputs = call(**{k: v for k, v in given.items() if v is not None}, **extra)
            return {name: outputs[name] for name in names}

    return Named().eval()


def _at_last_end(model: Any) -> Callable[..., Any]:
    """BART classifies at the last end token, which it picks in a way that cannot be traced."""
    import torch

    def call(**inputs: Any) -> dict[str, Any]:
        states, ids = model.base_model(**inputs)[0], inputs["input_ids"]
        last = ((ids == model.config.eos_token_id) * torch.arange(ids.shape[1])).argmax(1)
        picked = states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))
        return {"logits": model.classification_head(picked.squeeze(1))}

    return call
