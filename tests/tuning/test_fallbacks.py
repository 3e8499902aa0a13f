from types import SimpleNamespace

import pytest

from toolkit.tuning.choice import _still_worth_testing
from toolkit.tuning.trials import Trial

BLAMING = SimpleNamespace(blames_last_stage=lambda _: True)


@pytest.mark.parametrize(("ratio", "left"), [(0.5, [0.35, None]), (0.1, [0.4, 0.35, None])])
def test_a_recovered_last_stage_that_fails_rules_out_only_those_that_lose_as_much(ratio, left):
    failed = Trial("pruned-int8", prune=ratio, is_recovered=True, cascade=1, pooled=object())
    slower = [Trial("pruned-int8", prune=0.4), Trial("pruned-int8", prune=0.35), Trial("int8")]
    assert [trial.prune for trial in _still_worth_testing(slower, failed, BLAMING)] == left
