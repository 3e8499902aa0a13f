"""Running a cascade: each stage answers the rows that it is sure of, and passes on the rest."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Session, Settings, Tensors
from toolkit.backends.early_answers import (
    calibrated,
    from_logits,
    gives_probabilities,
    is_answered,
    to_logits,
)
from toolkit.bundle import BundleInfo
from toolkit.bundle.cascade import HIDDEN_OUTPUT, LAST_STAGE, NOVELTY_OUTPUT, REST_COMPONENT

# A cascade's session adds this output: for each row, the index of the stage that answered it.
STAGE_OUTPUT = "toolkit.stage"


def stage_settings(info: BundleInfo, component: str, settings: Settings) -> Settings:
    """Adjust the settings for one component, so that the stages' threads do not fight for cores."""
    stages = info.cascade.stages if info.cascade else ()
    if any(stage.name == component and stage.kind == "student" for stage in stages):
        return replace(settings, threads=1)
    # Each stage has a pool of its own, which must not spin while the next stage runs.
    has_pools = any(stage.kind != "student" for stage in stages)
    return replace(settings, is_served=True) if has_pools else settings


class CascadeSession:
    """Runs the stages in turn. Each gets a new batch, of only the rows that are still open."""

    def __init__(self, info: BundleInfo, component: Callable[[str], Session]) -> None:
        assert info.cascade
        self.component, self._stages = component, info.cascade.stages
        self._output, self._is_probability = info.main_output.name, gives_probabilities(info)
        # Padding changes the last bits of a sum, and int8 can turn that into another answer.
        self._mask = None if info.is_exact or info.main_input.fixed(1) else info.mask_input
        last = REST_COMPONENT if self._stages[-1].kind == "exit" else LAST_STAGE
        self._sessions = [
            (component(name), [spec.name for spec in info.components.get(name, info).inputs])
            for name in (*(stage.name for stage in self._stages), last)
        ]

    def infer(self, inputs: Tensors, *, may_answer_early: bool = True) -> dict[str, NDArray[Any]]:
        answers = [
            answer
            for rows, batch in self._without_padding(inputs)
            for answer in self._answers(rows, dict(batch), may_answer_early)
        ]
        if len(answers) == 1:
            stage, rows, output = answers[0]
            return {self._output: output, STAGE_OUTPUT: np.full(len(rows), stage)}
        stages, every_row, outputs = zip(*answers, strict=True)
        order = np.concatenate(every_row).argsort()
        return {
            self._output: np.concatenate(outputs)[order],
            STAGE_OUTPUT: np.repeat(stages, list(map(len, every_row)))[order],
        }

    def _without_padding(self, inputs: Tensors) -> Iterator[tuple[NDArray[np.intp], Tensors]]:
        """Yield the rows of each length as a batch, with their places among `inputs`."""
        mask = inputs[self._mask] if self._mask else None
        if mask is None or mask[:, -1:].all():
            yield np.arange(len(next(iter(inputs.values())))), inputs
            return
        lengths = mask.shape[1] - (mask[:, ::-1] != 0).argmax(axis=1)
        for length in np.unique(lengths):
            rows = np.flatnonzero(lengths == length)
            yield rows, {name: value[rows, :length] for name, value in inputs.items()}

    def _answers(
        self, rows: NDArray[np.intp], inputs: dict[str, NDArray[Any]], may_answer_early: bool
    ) -> Iterator[tuple[int, NDArray[np.intp], NDArray[Any]]]:
        """Yield the index of each stage that answers any rows, with those rows and their output."""
        for index, stage in enumerate(self._stages if len(rows) else ()):
            if not may_answer_early and stage.kind != "exit":
                continue
            outputs = self._run(index, inputs)
            if stage.kind == "exit":
                inputs[HIDDEN_OUTPUT] = outputs[HIDDEN_OUTPUT]
            output = outputs[self._output]
            logits = to_logits(output, self._is_probability)
            is_done = is_answered(stage, logits, outputs[NOVELTY_OUTPUT])
            if may_answer_early and is_done.any():
                scores = calibrated(stage, logits[is_done])
                yield index, rows[is_done], from_logits(scores, output, self._is_probability)
                if is_done.all():
                    return
                rows, inputs = rows[~is_done], {k: v[~is_done] for k, v in inputs.items()}
        yield len(self._stages), rows, self._run(-1, inputs)[self._output]

    def _run(self, index: int, inputs: Tensors) -> Tensors:
        session, names = self._sessions[index]
        return session.infer({name: inputs[name] for name in names})
