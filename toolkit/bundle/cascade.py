"""The description of a cascade: the early stages that may answer in place of the main model."""

import math
from typing import Literal, Self

from pydantic import Field, FiniteFloat, JsonValue, model_validator

from toolkit.bundle.record import Record

# The name of the stage that answers what no early stage does. It is the main component.
LAST_STAGE = "model"
# The name of the first stage of a reranker's cascade.
EXCERPT_STAGE = "excerpt"
# Beside the model's output, an early stage gives each input's distance from the tuning data. An
# early exit also gives its hidden states, from which the component REST_COMPONENT goes on.
NOVELTY_OUTPUT, HIDDEN_OUTPUT = "toolkit.novelty", "toolkit.hidden"
REST_COMPONENT = "rest"

# A small network of its own; the model's first layers with a new head, which as an `exit` pass
# their work on; or the model at fewer pixels or tokens.
StageKind = Literal["student", "layers", "exit", "reduced"]


class Stage(Record):
    """An early stage, and the rule by which it answers. Its component has the same name."""

    name: str
    kind: StageKind
    # The least confidence, which is p1 / (p1 + p2) of the stage's two best classes.
    threshold: float = Field(ge=0.5)
    max_novelty: FiniteFloat
    # The only classes that it may answer with, if the data lacked some.
    classes: tuple[int, ...] | None = None
    # Pairs of the stage's and the source's log-odds of the best class, at equal quantiles.
    calibration: tuple[tuple[FiniteFloat, FiniteFloat], ...] = ()


class Cascade(Record):
    stages: tuple[Stage, ...] = Field(min_length=1)
    # The task's options that the stages were made for, such as zero-shot's candidate labels. With
    # any, the task runs the early stages on whole examples, and `infer` runs only the main model.
    options: dict[str, JsonValue] = Field(default={})

    @model_validator(mode="after")
    def _exit_is_last(self) -> Self:
        if any(stage.kind == "exit" for stage in self.stages[:-1]):
            raise ValueError("only the last of the early stages can be an exit")
        return self

    @property
    def components(self) -> list[str]:
        """The components that it needs beside the main one."""
        rest = [REST_COMPONENT] if self.stages[-1].kind == "exit" else []
        return [*(stage.name for stage in self.stages), *rest]

    @property
    def stage_names(self) -> tuple[str, ...]:
        return *(stage.name for stage in self.stages), LAST_STAGE

    def never_answering_early(self) -> "Cascade":
        """Return the worst case, in which every input passes through every stage."""
        stages = tuple(stage.model_copy(update={"threshold": 2.0}) for stage in self.stages)
        return self.model_copy(update={"stages": stages})

    def __str__(self) -> str:
        early = (f"{stage.name} at a confidence of {stage.threshold:.4g}" for stage in self.stages)
        return f"{', then '.join(early)}, then the {LAST_STAGE}"


class Rescoring(Record):
    """A reranker's cascade. The model scores an excerpt of each document, and the best in full."""

    # The tokens of a document that the first stage reads.
    tokens: int = Field(ge=1)
    # So many of `depth` documents are rescored. Of more documents it is the same share.
    count: int = Field(ge=0)
    depth: int = Field(ge=1)

    def count_among(self, documents: int) -> int:
        return max(self.count, math.ceil(self.count * documents / self.depth))

    def __str__(self) -> str:
        return (
            f"{self.tokens} tokens of each document, then the best {self.count} of "
            f"{self.depth} in full"
        )
