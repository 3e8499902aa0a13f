"""The search over Recipes for a model that is judged by retrieval.

Documents are long, so most is gained by reading less of them: an embedding model cuts them short,
and a reranker becomes a cascade. Pruned weights are tried after that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np

from toolkit.bundle import Bundle
from toolkit.bundle.cascade import Rescoring
from toolkit.models.recipes import apply_steps
from toolkit.models.steps.distill import Recover
from toolkit.models.steps.prune import Prune
from toolkit.models.steps.quantize import Method, Quantize
from toolkit.models.steps.search import Rescore, Shorten
from toolkit.models.steps.step import StepContext
from toolkit.tasks import task_of
from toolkit.tasks.common.retrieval import TOP, SearchTask
from toolkit.tuning.rescoring import missed_points, queries_at_risk, rescored
from toolkit.tuning.search import Search
from toolkit.tuning.trials import Scorer, Trial

_WEIGHT_RATIOS = (0.15, 0.3, 0.45)
# The shares of the work that are left when texts are cut short, and in a cascade's first stage.
_SHORTENED_SHARES, _STAGE_SHARES = (0.87, 0.75, 0.65, 0.56, 0.48, 0.4), (0.16, 0.22)
_MIN_TOKENS, _TOKEN_STEP = 16, 8
# A text of this many tokens spends as long in attention as in the rest of the model.
_ATTENTION_TOKENS = 700
# The shares of the accuracy limit that cascades aim at. Few queries miss the rare bad cases.
_CASCADE_AIMS = (0.75, 0.4)
# A cascade that is predicted to leave more of the work is not worth its risk.
_MAX_CASCADE_WORK = 0.85
_MEASURED_TEXTS = 500


@dataclass
class RetrievalSearch:
    trials: list[Trial]
    search: Search
    scorer: Scorer
    context: StepContext
    tries_cascades: bool
    # The time for training a pruned model, or 0 if there is to be none.
    recovery_seconds: float
    _missed: dict[Rescore, float] = field(default_factory=dict)

    def run(self, plain: Trial) -> None:
        """Go on from round-to-nearest int8. Each kind of change grows until it fails."""
        method: Method | None = None
        best = self.trials[0]
        if plain.search:
            static = self.search.try_steps([Quantize("static")], self.context)
            best = next(own for own in (static, plain, best) if own.search and not own.refusal)
            method = "static" if best is static else "fitted" if best is plain else None
        self._read_less(best)
        int8 = [Quantize(method)] if method else []
        for ratio in _WEIGHT_RATIOS:
            pruned = self.search.try_steps([Prune(ratio), *int8], self.context)
            if pruned.search and pruned.refusal and self.recovery_seconds:
                steps = [Prune(ratio), Recover(self.recovery_seconds), *int8]
                pruned = self.search.try_steps(steps, self.context)
            if pruned.refusal:
                return
            self._read_less(pruned)

    def _read_less(self, source: Trial) -> None:
        if not self._task.reranks:
            for tokens in self._limits_for(_SHORTENED_SHARES):
                if self._try(source, Shorten(tokens), f"{tokens} tokens").refusal:
                    return
        elif self.tries_cascades:
            self._try_cascades(source)

    def _try_cascades(self, source: Trial) -> None:
        """Work out each cascade's rankings from its two stages' scores, and run only the best."""
        assert source.bundle and source.search
        if not self._cascades:
            return
        full, floats = map(self.scorer.searched, (source.bundle, self.context.original))
        self._missed = self._missed or self._missed_points(source.bundle)
        drops = dict[Rescore, float]()
        for alone, steps in self._cascades.items():
            short = self.scorer.searched(apply_steps(source.bundle, [alone], self.context))
            for step in steps:
                answers = rescored(short.answers, full.answers, Rescoring(**vars(step)))
                found = self.scorer.score_of(replace(full, answers=answers), floats)
                by_parts = max(source.search.expected_drop, 0) + self._missed.get(step, -math.inf)
                drops[step] = max(found.expected_drop, by_parts)
        limits = (aim * self.scorer.gate.max_drop for aim in _CASCADE_AIMS)
        within = ([step for step, drop in drops.items() if drop <= limit] for limit in limits)
        for step in dict.fromkeys(min(own, key=self._cascade_work) for own in within if own):
            self._try(source, step, f"{step.tokens} tokens, then the best {step.count}")

    @cached_property
    def _cascades(self) -> dict[Rescore, list[Rescore]]:
        """Each first stage as a model of its own, with the cascades that start with it."""
        depth = round(fmean(map(len, self.scorer.parts.search.examples.candidates or ())))
        counts = sorted({*np.geomspace(TOP, depth, 20).round().astype(int).tolist()})
        found = dict[Rescore, list[Rescore]]()
        for tokens, count in product(self._limits_for(_STAGE_SHARES), counts):
            if self._cascade_work(step := Rescore(tokens, count, depth)) < _MAX_CASCADE_WORK:
                found.setdefault(replace(step, count=0), []).append(step)
        return found

    def _missed_points(self, bundle: Bundle) -> dict[Rescore, float]:
        """Measure on the spare queries what each cascade loses against its own last stage.

        That loss comes from a few queries in a hundred, too few for the search's queries to show.
        """
        spare = self.scorer.parts.spare
        if not (spare and (judgments := self.scorer.labels_of(spare))):
            return {}
        candidates = spare.examples.candidates or ()
        shorts = {
            alone: self.scorer.answers_on(apply_steps(bundle, [alone], self.context), spare)
            for alone in self._cascades
        }
        risks = (queries_at_risk(own, candidates, judgments) for own in shorts.values())
        rows = sorted(set[int]().union(*risks))
        exact = self.scorer.answers_on(bundle, spare.take(rows)) if rows else []
        full = dict(zip(rows, exact, strict=True))
        return {
            step: missed_points(shorts[alone], full, judgments, Rescoring(**vars(step)))
            for alone, steps in self._cascades.items()
            for step in steps
        }

    def _try(self, source: Trial, step: Shorten | Rescore, title: str) -> Trial:
        assert source.bundle
        bundle = apply_steps(source.bundle, [step], self.context)
        return self.search.try_reduced(source, bundle, title)

    def _limits_for(self, shares: Sequence[float]) -> list[int]:
        """Return the limits on a text's tokens that leave about these shares of the work."""
        limits = range(_MIN_TOKENS, int(self._lengths[1].max()), _TOKEN_STEP)
        fitting = ([own for own in limits if self._work(own) <= share] for share in shares)
        return list(dict.fromkeys(max(own) for own in fitting if own))

    def _cascade_work(self, step: Rescore) -> float:
        return self._work(step.tokens) + step.count / step.depth

    def _work(self, limit: int) -> float:
        """Estimate the share of the work that is left if texts are cut to so many tokens."""
        fixed, own = self._lengths
        lengths = fixed + np.minimum(own, limit), fixed + own
        cut, whole = (np.sum(n * (1 + n / _ATTENTION_TOKENS)) for n in lengths)
        return float(cut / whole)

    @cached_property
    def _lengths(self) -> tuple[Any, Any]:
        """For typical inputs, the tokens that are never cut, and those that may be."""
        task = self._task
        inputs = task.typical_inputs(self.scorer.parts.search.examples).sample(_MEASURED_TEXTS)
        whole = np.array([len(row.ids) for row in task.processor.rows(inputs)])
        if not inputs.pairs:
            return 0, whole
        queries = task.processor.rows(replace(inputs, pairs=("",) * len(inputs)))
        fixed = np.minimum([len(row.ids) for row in queries], whole)
        return fixed, whole - fixed

    @cached_property
    def _task(self) -> SearchTask:
        task = task_of(self.context.original)
        assert isinstance(task, SearchTask)
        return task
