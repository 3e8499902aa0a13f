"""A transformers model for a task, as a module with named tensors. This runs in the torch build."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolkit.bundle import TensorSpec

LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}

_LOADERS = {
    "image-classification": "AutoModelForImageClassification",
    "text-classification": "AutoModelForSequenceClassification",
    "zero-shot-classification": "AutoModelForSequenceClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "token-classification": "AutoModelForTokenClassification",
    "feature-extraction": "AutoModel",
}


def load_model(checkpoint: Path, task: str, model_format: str) -> Any:
    import torch
    import transformers

    options = {**LOCAL, "use_safetensors": True, "dtype": torch.float32}
    if model_format == "onnx":
        # The fused attention operator is exported with guards against NaN that cost time.
        options["attn_implementation"] = "eager"
    loader = getattr(transformers, _LOADERS[task])
    model, report = loader.from_pretrained(checkpoint, output_loading_info=True, **options)
    unused = ["num_batches_tracked"] + ["pooler."] * (task == "feature-extraction")
    # transformers fills what is missing with random numbers.
    if missing := sorted(k for k in report["missing_keys"] if not any(u in k for u in unused)):
        raise ValueError(f"its weights lack {missing[0]}, so it is not trained for {task}.")
    return model.eval().requires_grad_(False)


def output_specs(task: str, config: Any) -> tuple[TensorSpec, ...]:
    tokens = ("batch", "length")
    shapes: dict[str, tuple[int | str, ...]] = {"logits": ("batch", config.num_labels)}
    if task == "question-answering":
        shapes = {"start_logits": tokens, "end_logits": tokens}
    elif task == "token-classification":
        shapes = {"logits": (*tokens, config.num_labels)}
    elif task == "feature-extraction":
        shapes = {"last_hidden_state": (*tokens, config.hidden_size)}
    return tuple(TensorSpec(name=name, dtype="float32", shape=own) for name, own in shapes.items())


def positions_of(model: Any) -> int:
    """The most tokens that it takes. RoBERTa counts its positions from past the padding's."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    total: int = getattr(model.config, "max_position_embeddings", 512)
    return total if padding is None else total - int(padding) - 1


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
