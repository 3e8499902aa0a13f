"""SmoothQuant for T5's output layer, whose input has a few channels far larger than the rest.

CTranslate2 gives all the channels of a token one scale, and most of what T5 loses in int8 is lost
there. So the last norm divides each channel by a factor, and the output layer multiplies by it.
"""

from collections.abc import Sequence
from typing import Any

from toolkit.data.tables import in_chunks

MODEL_TYPES = ("t5", "mt5")

_BATCH, _MAX_PROMPTS, _MAX_TOKENS = 16, 32, 64
# The share of a channel's range that moves from the activations to the weights.
_STRENGTH = 0.5


def smooth_output_layer(model: Any, tokenizer: Any, prompts: Sequence[str]) -> None:
    """Change a model in place, by its answers to these prompts. In float it computes the same."""
    import torch

    seen: list[Any] = []
    model.lm_head.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].flatten(0, -2).abs().amax(0))
    )
    spread = prompts[:: -(-len(prompts) // _MAX_PROMPTS)]
    for texts in in_chunks(sorted(spread, key=len), _BATCH):
        given = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        model.generate(**given, max_new_tokens=_MAX_TOKENS, num_beams=1, do_sample=False)
    peaks, weights = torch.stack(seen).amax(0), model.lm_head.weight
    peaks = peaks.clamp(min=0.05 * peaks.median())
    # Each row of weights has its own scale, so a column counts by its share of its rows' ranges.
    shares = weights / weights.abs().amax(1, keepdim=True).clamp(min=1e-12)
    columns = shares.square().mean(0).sqrt().clamp(min=1e-3)
    factors = peaks**_STRENGTH / columns ** (1 - _STRENGTH)
    factors /= factors.log().mean().exp()
    model.decoder.final_layer_norm.weight.div_(factors)
    # The embeddings may be the same tensor, and must stay as they are.
    model.lm_head.weight = torch.nn.Parameter(weights * factors, requires_grad=False)
