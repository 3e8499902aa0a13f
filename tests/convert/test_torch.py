"""Users' torch programs, compared with what the module itself answers."""

import numpy as np
import pytest

import toolkit
from tests.published import bare_outputs
from toolkit.errors import InputError

pytestmark = pytest.mark.real

MAKE = """
import pathlib, sys
import numpy as np, torch
from torch import nn

folder = pathlib.Path(sys.argv[1])
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()
        self.body = nn.Sequential(*first, nn.Conv2d(16, 32, 3))
        self.head = nn.Linear(32, 4)

    def forward(self, photo):
        features = self.body(photo).mean((2, 3))
        return self.head(features).softmax(1), features


class Odd(nn.Module):
    def forward(self, x):
        return torch.digamma(x.abs() + 1)


net, batch = Net().eval(), torch.randn(5, 3, 12, 12)
np.savez(folder / "case.npz", photo=batch, wanted=net(batch)[0].detach())
torch.jit.save(torch.jit.trace(net, batch[:1]), folder / "traced.pt")
torch.jit.save(torch.jit.script(net.body), folder / "scripted.pt")
free = ({0: torch.export.Dim.DYNAMIC},)
torch.export.save(torch.export.export(net, (batch,), dynamic_shapes=free), folder / "net.pt2")
torch.jit.save(torch.jit.trace(Odd(), batch), folder / "odd.pt")
torch.save(net.state_dict(), folder / "weights.pth")
"""
SHAPES = {"photo": (1, 3, 12, 12)}


@pytest.fixture(scope="module")
def made(in_torch, tmp_path_factory):
    in_torch(MAKE, folder := tmp_path_factory.mktemp("torch"))
    return folder


@pytest.mark.parametrize(
    ("name", "backends"),
    [
        ("traced.pt", ["torch", "torch-compile", "onnxruntime"]),
        ("net.pt2", ["torch", "onnxruntime"]),
    ],
)
def test_a_program_runs_natively_and_converted(made, name, backends):
    case = np.load(made / "case.npz")
    for backend in backends:
        with toolkit.load(made / name, backend=backend, trust_pickle=True, shapes=SHAPES) as model:
            found = model.infer({"photo": case["photo"]})
        np.testing.assert_allclose(found["output_0"], case["wanted"], atol=1e-5)
        assert model.bundle.info.activations == {"output_0": "none"}


CONVERT_AS_IF_LARGE = """
import pathlib, sys
from toolkit.bundle import open_bundle
from toolkit.convert.torch.importer import torch_to_onnx
from toolkit.graph import storage
storage.MAX_SINGLE_FILE_BYTES = 0
torch_to_onnx(open_bundle(pathlib.Path(sys.argv[1])), pathlib.Path(sys.argv[2]))
"""


def test_a_program_too_large_for_one_file_converts(cli, made, tmp_path):
    options = {"format": "torch", "variant": "float", "trust_pickle": True, "shapes": SHAPES}
    bundle, output = toolkit.get(made / "net.pt2", **options).bundle, tmp_path / "model.onnx"
    script = "python", "-c", CONVERT_AS_IF_LARGE, bundle.path, output
    assert (ran := cli("exec", "--backend", "torch", "--", *script)).code == 0, ran.err
    assert output.stat().st_size < (tmp_path / "model.onnx.data").stat().st_size
    case = np.load(made / "case.npz")
    found = bare_outputs(output, photo=case["photo"])["output_0"]
    np.testing.assert_allclose(found, case["wanted"], atol=1e-5)


@pytest.mark.parametrize("name", ["traced.pt", "net.pt2"])
def test_a_program_is_a_pickle(cli, made, name):
    cli("bench", made / name).refused(2, "--trust-pickle")


@pytest.mark.parametrize(
    ("name", "options", "phrase"),
    [
        ("scripted.pt", {}, "--shape input=1x3x224x224"),
        ("odd.pt", {"shapes": {"x": (1, 3)}}, "aten::digamma.*--backend torch"),
        ("weights.pth", {}, "weights alone"),
    ],
)
def test_what_cannot_be_used_is_named(made, name, options, phrase):
    with pytest.raises(InputError, match=phrase):
        toolkit.get(made / name, trust_pickle=True, **options)
