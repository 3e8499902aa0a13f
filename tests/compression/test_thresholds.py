"""Choosing stages and thresholds, on made-up answers whose true risks are known."""

from dataclasses import replace

import numpy as np
import pytest

from toolkit.backends.early_answers import calibrated, is_answered, log_odds
from toolkit.compression.cascade.thresholds import EarlyStage, LastStage, fastest_plan

COUNT = 4000
EXACT = LastStage(10.0, np.zeros(COUNT, bool))


def stage(name, seconds, sureness, seed=0):
    """A stage whose answer with a lead of x is wrong with a chance of 1 / (1 + e^x)."""
    random = np.random.default_rng(seed)
    leads = random.exponential(sureness, COUNT)
    is_changed = random.random(COUNT) < 1 / (1 + np.exp(leads))
    classes, novelty = random.integers(2, size=COUNT), random.random(COUNT)
    return EarlyStage(name, "student", seconds, is_changed, classes, leads, leads, novelty)


def at_most(points):
    return lambda early, late: early + late <= points


def logits_of(early):
    return np.where(early.classes[:, None] == [0, 1], early.leads[:, None], 0.0)


def test_the_threshold_keeps_the_limit_on_other_samples_and_uses_most_of_it():
    plan = fastest_plan([stage("a", 1, 4)], [EXACT], at_most(2))
    (rule,), fresh = plan.stages(np.ones(COUNT)), stage("a", 1, 4, seed=1)
    answered = is_answered(rule, logits_of(fresh), fresh.novelty)
    assert 1.4 < 100 * np.mean(answered & fresh.is_changed) < 2.4
    assert plan.seconds == pytest.approx(1 + 10 * (1 - answered.mean()), rel=0.06)


def test_a_careful_last_stage_wins_where_a_faster_one_would_use_up_the_limit():
    pruned = LastStage(7.0, np.arange(COUNT) % 50 == 0)
    plans = (fastest_plan([stage("a", 0.1, 4)], [EXACT, pruned], at_most(n)) for n in (1, 6))
    assert [plan.last for plan in plans] == [EXACT, pruned]


def test_a_last_stage_that_was_lucky_on_the_samples_is_judged_by_its_prediction():
    lucky = LastStage(7.0, EXACT.is_changed)
    for pruned, is_chosen in ((lucky, True), (replace(lucky, unobserved=2), False)):
        plan = fastest_plan([stage("a", 0.1, 4)], [EXACT, pruned], at_most(1))
        assert (plan.last is pruned) == is_chosen


def test_a_stage_that_saves_no_time_is_left_out():
    assert fastest_plan([stage("slow", 9.5, 4)], [EXACT], at_most(2)) is None
    stages = [stage("good", 1, 6), stage("poor", 2, 0.5, seed=1)]
    assert [own.name for own, _ in fastest_plan(stages, [EXACT], at_most(2)).early] == ["good"]


def test_an_exit_costs_nothing_for_the_inputs_that_go_on():
    alone = stage("exit", 6, 2)
    assert fastest_plan([alone], [EXACT], at_most(2)) is None
    assert fastest_plan([replace(alone, part_of=EXACT)], [EXACT], at_most(2)).seconds < 9


def test_an_unseen_class_is_never_answered():
    early = replace(stage("a", 1, 6), known_classes=(0,))
    (rule,) = fastest_plan([early], [EXACT], at_most(2)).stages(np.ones(COUNT))
    assert set(early.classes[is_answered(rule, logits_of(early), early.novelty)]) == {0}


def test_as_many_scores_pass_a_users_threshold_as_the_sources_do():
    early = stage("a", 1, 4)
    source = np.random.default_rng(2).gamma(4, 1.5, COUNT)
    (rule,) = fastest_plan([early], [EXACT], at_most(2)).stages(source)
    rows = is_answered(rule, logits_of(early), early.novelty)
    moved = calibrated(rule, logits_of(early)[rows])
    assert (moved.argmax(axis=1) == early.classes[rows]).all()
    for odds in np.log([9, 99, 999]):
        share = np.mean(source[rows] > odds)
        assert np.mean(log_odds(moved) > odds) == pytest.approx(share, abs=0.04)
    assert np.mean(early.leads[rows] > np.log(99)) < np.mean(source[rows] > np.log(99)) - 0.04
