import numpy as np
import pytest

import toolkit
from tests import redundant
from toolkit.errors import InputError, SystemFault
from toolkit.models.steps.bf16 import has_bf16


@pytest.fixture(scope="module")
def bf16(twins):
    return toolkit.get(twins.model, variant="bf16", target="zen4", **twins.description)


def test_an_image_runs_it_on_openvino_and_only_for_a_cpu_with_bf16(bf16):
    assert 'TOOLKIT_BACKEND="openvino"' in toolkit.dockerfile(bf16, target="sapphirerapids")
    with pytest.raises(InputError, match="bf16, which zen3 does not have"):
        toolkit.dockerfile(bf16, target="zen3")
    with pytest.raises(InputError, match="Use openvino"):
        toolkit.load(bf16, backend="onnxruntime")


@pytest.mark.real
def test_it_loads_only_where_the_cpu_has_it(bf16, twins):
    if not has_bf16(toolkit.detect()):
        with pytest.raises(SystemFault, match="has no bf16"):
            toolkit.load(bf16)
        return
    texts = redundant.encode(redundant.sentences(20, 3))
    with toolkit.load(bf16) as model:
        want = toolkit.load(twins.model).infer(texts)["logits"]
        np.testing.assert_allclose(model.infer(texts)["logits"], want, atol=0.3)
