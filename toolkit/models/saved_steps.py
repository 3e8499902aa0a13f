"""Reading a Step back from the form in which a Bundle's `recipe` has it."""

from collections.abc import Mapping
from typing import Any

from toolkit.errors import InputError, suggest
from toolkit.models.recipes import step_type
from toolkit.models.steps.cascade import MakeStage
from toolkit.models.steps.distill import Recover
from toolkit.models.steps.search import Rescore, Shorten
from toolkit.models.steps.step import Step
from toolkit.models.steps.vision import (
    FewerDecoderLayers,
    FewerQueries,
    QuickDecoding,
    SmallerInput,
)
from toolkit.techniques import TECHNIQUES

# The Steps that are not a technique's own, and so are not in that registry.
_FURTHER_STEPS: tuple[type[Step], ...] = (
    *(Recover, MakeStage, Shorten, Rescore),
    *(QuickDecoding, SmallerInput, FewerDecoderLayers, FewerQueries),
)


def step_types() -> dict[str, type[Step]]:
    return {own.name: own for own in (*map(step_type, TECHNIQUES), *_FURTHER_STEPS)}


def step_from_json(saved: Mapping[str, Any]) -> Step:
    """Return the Step that `Step.to_json` describes. A cascade also needs its stages' Bundles."""
    settings, known = dict(saved), step_types()
    if (name := str(settings.pop("step", None))) not in known:
        raise InputError(f"There is no step named {name!r}. {suggest(name, known)}")
    try:
        return known[name](**settings)
    except TypeError:
        raise InputError(f"The step {name} cannot have the settings {settings}.") from None
