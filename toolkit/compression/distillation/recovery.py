"""Recovery: training a pruned model to give the source's outputs. It needs the torch build."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import Case, deviation, read_cases
from toolkit.bundle import Bundle
from toolkit.compression.distillation.jobs import Training
from toolkit.compression.distillation.torch_graph import TorchGraph
from toolkit.compression.distillation.training import train
from toolkit.compression.distillation.training_set import Schedule
from toolkit.errors import Unsupported
from toolkit.graph.storage import load_model, save_model
from toolkit.hardware import default_threads, detect
from toolkit.tasks import task_of

_EPOCHS, _BATCH_TOKENS, _RATE = 3, 512, 5e-5
_TOLERANCE = 1e-3


def recover(source: Bundle, training: Training) -> None:
    cases, model = read_cases(training.training_set), load_model(source.model_path)
    graph = TorchGraph(model)
    torch.set_num_threads(default_threads(detect()))
    with blaming_the_model(f"train {source.info.name}"):
        names = _trainable_outputs(graph, source, cases[0])
        views: list[Callable[[Any], Any]] = [itemgetter(name) for name in names]
        main = source.info.main_output.name
        if main in names and cases[0].outputs[main].ndim == 3 and task_of(source).has_pooling:
            # Errors that all tokens share are a small part of their own, and all of an embedding's.
            is_first = source.info.pooling and source.info.pooling.modes == ("cls",)
            views.append(lambda own: own[main][:, 0] if is_first else own[main].mean(1))
        # Each output counts alike, whatever its scale.
        variances = [max(np.mean([view(c.outputs).var() for c in cases]), 1e-12) for view in views]

        def loss_of(batch: Case) -> torch.Tensor:
            found = graph(batch.inputs)
            errors = ((v(found) - torch.tensor(v(batch.outputs))).square().mean() for v in views)
            return sum(error / own for own, error in zip(variances, errors, strict=True))

        schedule = Schedule(training.seconds, _EPOCHS, _BATCH_TOKENS)
        train(graph.weights.values(), loss_of, cases, schedule, _RATE)
    graph.write_back()
    save_model(model, training.output)


def _trainable_outputs(graph: TorchGraph, source: Bundle, labelled: Case) -> list[str]:
    """Return the outputs to learn, after checking that torch computes them as the runtime does."""
    case = read_cases(source.path)[0]
    with torch.no_grad():
        found = graph(case.inputs)
    ours = {n: v.numpy() for n, v in found.items() if torch.is_tensor(v) and n in labelled.outputs}
    expected = Case({}, {name: case.outputs[name] for name in ours})
    if not ours or not deviation([expected], [Case({}, ours)]) <= _TOLERANCE:
        raise Unsupported(
            f"{source.info.name} cannot be trained, as torch does not reproduce its outputs.",
            "Only prune it.",
        )
    return list(ours)
