import json

import numpy as np
import pytest

from toolkit.cli.output import list_marker, print_json
from toolkit.deploy.fleet import _read_result
from toolkit.execution.cluster import JobOutcome
from toolkit.execution.job_logs import PACKED_VARIABLE

KUBELET_LIMIT = 10 << 20


@pytest.fixture
def log_of(monkeypatch, capsys):
    def printed(answers):
        monkeypatch.setenv(PACKED_VARIABLE, "1")
        print_json({"value": 90, "predicted": list_marker(0)}, [answers])
        return capsys.readouterr().out

    return printed


def read(log):
    return _read_result(JobOutcome(log), dict)


def random_texts(count):
    random = np.random.default_rng(0)
    return [random.bytes(500).hex() for _ in range(count)]


def test_a_result_of_64_mib_fits_one_log_file_among_other_lines(log_of):
    answers = [f"{index % 1000} {'a class ' * 128}" for index in range(1 << 16)]
    assert len(json.dumps(answers)) > 64 << 20
    log = log_of(answers).replace("\n", "\nA warning on stderr.\n")
    assert len(log) < KUBELET_LIMIT
    assert read(log) == {"schema": 1, "value": 90, "predicted": answers}


def test_answers_that_do_not_fit_give_way_to_the_scores(log_of):
    assert read(log_of(random_texts(14_000))) == {"schema": 1, "value": 90, "predicted": []}


def test_a_log_that_was_rotated_or_cut_is_explained(log_of):
    log = log_of(random_texts(20))
    assert "containerLogMaxSize" in read(log.partition("\n")[2])
    assert "containerLogMaxSize" in read(log[:-9])
    assert "holds no Result" in read("Hello.")


def test_an_earlier_images_plain_result_is_read():
    assert read('Timing.\n{"schema": 1, "value": 2}\nDone.') == {"schema": 1, "value": 2}
