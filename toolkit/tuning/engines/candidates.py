"""Making and scoring the candidates: each engine's recipes, shorter windows and shortlists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from toolkit import progress
from toolkit.backends import Backend
from toolkit.bundle import Bundle
from toolkit.convert.engines.converters import CONVERTERS
from toolkit.errors import ToolkitError
from toolkit.execution.deadline import OutOfTime
from toolkit.models.engine_origin import EngineOrigin
from toolkit.models.steps.shortlist import Shortlists
from toolkit.tuning.engines.scoring import EngineScorer
from toolkit.tuning.trials import Trial

# The seconds of silence that Whisper's encoder gets after a clip, from the safest down.
PADDINGS = (10.0, 5.0, 2.0)
# The shares of the output layer that a shortlist keeps, from the safest down.
SHORTLIST_SHARES = (0.55, 0.45, 0.35, 0.25)


@dataclass(frozen=True)
class Candidates:
    origin: EngineOrigin
    scorer: EngineScorer
    # Every trial is added here. The first is the model as it came.
    trials: list[Trial]
    # The text that a converter may calibrate on, if there is any.
    calibration: str

    def try_int8(self, engine: Backend) -> None:
        """Try an engine's int8 recipes until one passes. If none does, try its float."""
        if not any(self._try_recipe(engine, own) for own in self._recipes(engine, "int8")):
            self._try_float(engine)

    def try_int4(self, engine: Backend) -> None:
        """Try an engine's int4 recipes until one fails, as each loses more than the one before."""
        if any(own.variant == "int8" for own in self.passed_on(engine)):
            all(self._try_recipe(engine, own) for own in self._recipes(engine, "int4"))

    def try_shorter_windows(self, engine: Backend) -> None:
        if not (sources := self.passed_on(engine)):
            return
        source = sources[-1]
        assert source.bundle
        for padding in PADDINGS:
            trial = _like(source, f"a window of the clip and {padding:g} s")
            if not self._try(trial, partial(with_padding, source.bundle, padding)):
                return

    def try_shortlists(self, engine: Backend, prompts: Sequence[Sequence[int]]) -> None:
        if not (sources := self.passed_on(engine)):
            return
        assert sources[-1].bundle
        shortlists = Shortlists(sources[-1].bundle, prompts)
        for share in SHORTLIST_SHARES:
            trial = _like(sources[-1], f"{share:.0%} of the output tokens")
            if not self._try(trial, partial(shortlists.of_share, share)):
                return

    def passed_on(self, engine: Backend) -> list[Trial]:
        own = (trial for trial in self.trials if trial.engine == engine.name)
        return [trial for trial in own if trial.search and not trial.refusal]

    def _try_float(self, engine: Backend) -> None:
        if engine.name != self.trials[0].engine:
            trial = Trial("float", engine=engine.name)
            self._try(trial, partial(self.origin.bundle, engine.format))

    def _recipes(self, engine: Backend, variant: str) -> list[str]:
        recipes = CONVERTERS[engine.format].recipes if self.origin.convert else {}
        return [name for name, weights in recipes.items() if weights.variant == variant]

    def _try_recipe(self, engine: Backend, method: str) -> bool:
        assert self.origin.convert
        variant = CONVERTERS[engine.format].recipes[method].variant
        text = self.calibration if self.origin.takes_calibration(engine, variant) else ""
        trial = Trial(variant, f"{method} calibrated" if text else method, engine=engine.name)
        return self._try(trial, partial(self.origin.convert, engine.format, method, text))

    def _try(self, trial: Trial, make: Callable[[], Bundle]) -> bool:
        """Make and score a candidate, and return whether it passed."""
        self.trials.append(trial)
        try:
            trial.bundle = make()
            self.scorer.search(trial)
        except ToolkitError as error:
            trial.refusal = error.message
            progress.warn(f"{trial} on {trial.engine} is left out. {error.message}")
        except OutOfTime:
            trial.refusal = "The time ran out before it was ready."
            raise
        if trial.search:
            lost = trial.search.drop.value
            progress.note(f"{trial} on {trial.engine} had a drop of {lost:z.2f} in the search.")
        return trial.refusal is None


def _like(source: Trial, difference: str) -> Trial:
    return Trial(source.variant, source.method, positions=difference, engine=source.engine)


def with_padding(source: Bundle, padding: float) -> Bundle:
    info, generation = source.info, source.info.generation
    assert generation
    changes = {
        "generation": generation.model_copy(update={"padding_seconds": padding}),
        "recipe": (*info.recipe, {"step": "shorter-window", "padding_seconds": padding}),
    }
    return Bundle(source.path, info.model_copy(update=changes))
