"""The training loop. This module imports torch, so only the torch build's worker imports it."""

from collections.abc import Callable, Iterable, Sequence

import torch

from toolkit import progress
from toolkit.backends.checks.parity import Case
from toolkit.compression.distillation.training_set import Schedule, shuffled_batches

_WARM_UP = 0.04
_TEMPERATURE = 2.0
# The weight of the logits' squared error beside the divergence. It keeps their level right too.
_SQUARED_WEIGHT = 0.1


def train(
    parameters: Iterable[torch.Tensor],
    loss_of: Callable[[Case], torch.Tensor],
    cases: Sequence[Case],
    schedule: Schedule,
    rate: float,
) -> None:
    """Minimize a batch's mean loss with AdamW."""
    torch.set_flush_denormal(True)
    weights = list(parameters)
    optimizer = torch.optim.AdamW(weights, rate, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    shown = 0.0
    with progress.step("Training", 100) as advance:
        for done, batch in shuffled_batches(cases, schedule):
            optimizer.param_groups[0]["lr"] = rate * min(0.1 + done / _WARM_UP, 1 - done)
            optimizer.zero_grad()
            loss_of(batch).backward()
            if torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                optimizer.step()
            if done - shown > 0.01:
                advance(100 * (done - shown))
                shown = done


def classifier_loss(logits: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """Return the distillation loss of Hinton and others (2015), with a little squared error."""
    ours, theirs = ((own / _TEMPERATURE).log_softmax(dim=1) for own in (logits, teacher))
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    squared = torch.nn.functional.mse_loss(logits, teacher)
    return _TEMPERATURE**2 * divergence + _SQUARED_WEIGHT * squared
