"""Serving a cascade: its stages in the answers and the metrics, and the audit of early answers."""

import json
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import toolkit
from tests import tiny, topics
from tests.backends.test_cascade import with_bound
from tests.waiting import wait_until
from toolkit import progress
from toolkit.errors import InputError


def metrics(server):
    text = urllib.request.urlopen(f"{server.url}/metrics").read().decode()
    samples = (own for family in text_string_to_metric_families(text) for own in family.samples)
    return {(own.name, own.labels.get("stage")): own.value for own in samples}


def test_texts_and_tensors_are_counted_and_audited(topic_project, topic_bundle, tmp_path):
    hasty = topics.with_exit(topic_bundle, topic_bundle, threshold=0.52, max_novelty=1e9)
    # The 120 closest calls, so that some change, and no more audits wait than may.
    many = topics.texts(3000, seed=7, topics=(0, 1, 2, 3))
    ranked = np.sort(tiny.bare_run(topic_project.model, topics.encode(many)))
    some_texts = [many[row] for row in np.argsort(ranked[:, -1] - ranked[:, -2])[:120]]
    inputs, model = topics.encode(some_texts), with_bound(hasty, tmp_path / "bound", 0.1)
    source = tiny.bare_run(topic_project.model, inputs).argmax(axis=1)
    with (
        progress.reporting_to(warnings := progress.WarningKeeper()),
        toolkit.Server(model, http_port=0, grpc_port=None, audit=1) as server,
    ):
        body = json.dumps({"instances": some_texts}).encode()
        reply = urllib.request.urlopen(f"{server.url}/v1/models/topics:predict", body)
        predictions = json.load(reply)["predictions"]
        outputs = server.submit("topics", inputs).result()
        early = 2 * sum(own["stage"] == "exit" for own in predictions)
        wait_until(lambda: metrics(server)["toolkit_audited_total", None] == early)
        found = metrics(server)
    assert list(outputs) == ["logits"]
    changed = np.sum(outputs["logits"].argmax(axis=1) != source)
    assert found["toolkit_audit_disagreements_total", None] == 2 * changed > 3
    assert found["toolkit_stage_answers_total", "model"] == 240 - early > 0
    assert found["toolkit_stage_share", "exit"] == pytest.approx(early / 240)
    assert sum("past its bound" in text for text in warnings.kept) == 1


@pytest.mark.parametrize("share", [-0.1, 5, float("nan")])
def test_the_share_is_from_0_to_1(cascade_bundle, share):
    with pytest.raises(InputError, match="--audit cannot be"):
        toolkit.Server(cascade_bundle.path, http_port=0, audit=share)
