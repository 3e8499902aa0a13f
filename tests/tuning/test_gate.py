import math

import numpy as np
import pytest

from toolkit.agreement.recording import Recording
from toolkit.agreement.summaries import summarize
from toolkit.bundle import OutputKind
from toolkit.tasks import task_of
from toolkit.tuning import gate as gates
from toolkit.tuning.gate import Gate
from toolkit.tuning.sparsity_search import Outcome, SparsitySearch, ratios_up_to


@pytest.fixture
def score(text_bundle):
    kinds = (OutputKind(output="logits", kind="classes", axis=1),)

    def recording(answers):
        summaries = [summarize(np.eye(2)[[own]], kinds, True)[0] for own in answers]
        return Recording([[own] for own in answers], kinds, [summaries])

    def score(answers, floats, labels):
        return gates.score(task_of(text_bundle), *map(recording, (answers, floats)), labels)

    return score


@pytest.fixture
def scored(score):
    def scored(lost, gained, total):
        labels = [0] * total
        floats = [1] * (total // 10) + [0] * (total - total // 10)
        answers = [0] * gained + floats[gained : total - lost] + [1] * lost
        return score(answers, floats, labels)

    return scored


def test_strict_gates_on_the_upper_bound(scored):
    found = scored(lost=12, gained=7, total=1000)
    assert (found.baseline, found.value, found.agreement) == (90, 89.5, 98.1)
    assert Gate(1, False, 1000).gated_drop(found) == 0.5
    assert Gate(1, True, 1000).gated_drop(found) == found.drop.high > 1


def test_without_labels_every_changed_answer_is_lost(score):
    found = score([1] * 3 + [0] * 97, [0] * 100, None)
    assert (found.drop.value, found.expected_drop, found.value) == (3, 3, 97)


def test_luck_does_not_make_a_noisy_model_promising(scored):
    gate = Gate(1, False, 200)
    assert not gate.is_promising(scored(lost=9, gained=9, total=200))
    assert gate.is_promising(scored(lost=3, gained=0, total=200))
    assert gate.is_hopeless(scored(lost=15, gained=2, total=100))
    assert not gate.is_hopeless(scored(lost=3, gained=1, total=100))


def test_strict_needs_enough_data_to_pass_anything():
    assert not Gate(1, True, 300).can_pass
    assert Gate(1, True, 400).can_pass


def search_ratios(limit, slope):
    """The ratios tried on a model that passes up to `limit`."""
    search = SparsitySearch(Gate(1, False, 500), ratios_up_to(0.9), lambda r: 0.3 * r**3, 0.5, 9)
    tried = {}
    while (ratio := search.next_ratio(tried)) is not None:
        assert ratio not in tried
        tried[ratio] = Outcome(math.hypot(0.5, slope * (0.3 * ratio**3) ** 0.5), ratio <= limit)
    return tried


@pytest.mark.parametrize(("limit", "slope"), [(0.6, 13), (0.25, 45), (0.85, 4)])
def test_a_few_trials_find_the_highest_ratio_and_lower_ones_to_fall_back_to(limit, slope):
    tried = search_ratios(limit, slope)
    assert limit in list(tried)[:3]
    assert len([ratio for ratio in tried if ratio < limit]) >= 2
    assert len(tried) <= 6


def test_a_fallback_that_fails_is_replaced_by_the_ratio_below_it():
    search = SparsitySearch(Gate(1, False, 218), ratios_up_to(0.9), lambda r: 0.3 * r**3, 0.5, 9)
    tried = {0.45: Outcome(1.4, True), 0.6: Outcome(1.4, True), 0.65: Outcome(3.7, False)}
    assert search.next_ratio({**tried, 0.55: Outcome(3.2, False)}) == 0.5
    assert search.next_ratio({**tried, 0.55: Outcome(1.4, True)}) is None


def test_the_last_trial_that_there_is_time_for_takes_a_lower_ratio():
    search = SparsitySearch(Gate(1, False, 500), ratios_up_to(0.9), lambda r: 0.3 * r**3, 0.5, 9)
    assert 0 < search.last_ratio({}) < search.next_ratio({})
    passed = {0.1: Outcome(0.5, True)}
    assert search.last_ratio(passed) == search.next_ratio(passed)


def test_beside_cascades_no_time_goes_to_the_least_ratio_or_to_one_that_is_likely_to_fail():
    search = SparsitySearch(Gate(1, False, 500), ratios_up_to(0.9), lambda r: 0.3 * r**3, 0.5, 9)
    tried = {0.1: Outcome(0.5, True), 0.15: Outcome(0.5, True), 0.2: Outcome(12, True)}
    assert search.next_ratio(tried) == 0.05
    assert search.next_ratio({**tried, 0.05: Outcome(0.5, True)}) == 0.25
    assert search.beside_cascades().next_ratio(tried) is None


def test_a_ratio_that_changed_few_answers_by_luck_is_still_predicted_to_change_more():
    search = SparsitySearch(Gate(1, False, 218), ratios_up_to(0.9), lambda r: 0.3 * r**3, 0.5, 9)
    tried = {0.35: Outcome(1.4, True), 0.6: Outcome(1.4, True), 0.65: Outcome(3.7, False)}
    light, heavy = (search.predicted_changed(ratio, tried) for ratio in (0.35, 0.6))
    assert light < 2 < 2.5 < heavy < 3.7
    assert 0.35 <= search.aimed_at(0.5).highest_likely(tried) < 0.6


def test_when_nothing_passes_the_unpruned_model_is_tried_last():
    assert list(search_ratios(-1, 300))[-1] == 0
