from pathlib import Path

import pytest

from toolkit.data import Examples
from toolkit.errors import InputError

NUMBERS = tuple(map(str, range(10)))
EXAMPLES = Examples(Path("data"), NUMBERS, NUMBERS, NUMBERS)


def test_a_sample_is_fixed_ordered_and_aligned():
    sample = EXAMPLES.sample(4)
    assert len(sample) == 4
    assert sample.inputs == sample.pairs == sample.labels == ("2", "3", "5", "7")


@pytest.mark.parametrize("limit", [None, 10, 11])
def test_a_generous_limit_keeps_everything(limit):
    assert EXAMPLES.sample(limit) == EXAMPLES


def test_a_sample_of_unlabelled_data_is_unlabelled():
    sample = Examples(Path("data"), NUMBERS).sample(2)
    assert (sample.pairs, sample.labels) == (None, None)


def test_a_limit_of_zero_is_refused():
    with pytest.raises(InputError, match="leaves no examples"):
        EXAMPLES.sample(0)
