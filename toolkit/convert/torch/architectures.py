"""Networks that transformers lacks, with their publishers' names for the weights.

timm and torchreid both need torchvision, which does not import beside torch's CPU wheel.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

Weights = Mapping[str, Any]


class Network(torch.nn.Module):  # type: ignore[misc]
    """A module whose forward pass is the function `layers`, which asks for weights by name."""

    def __init__(
        self, layers: Callable[["Network", Any], Any], weights: Weights, output: str
    ) -> None:
        super().__init__()
        self._layers, self._output, self._weights = layers, output, dict(weights)

    def forward(self, pixel_values: Any) -> dict[str, Any]:
        return {self._output: self._layers(self, pixel_values)}

    def has(self, name: str) -> bool:
        return name in self._weights

    def weight(self, name: str) -> Any:
        """Return a weight. It is registered on first use, so unused weights are not exported."""
        key = name.replace(".", "_")
        if not hasattr(self, key):
            if name not in self._weights:
                raise ValueError(f"its weights lack {name}.")
            self.register_parameter(key, torch.nn.Parameter(self._weights[name].float(), False))
        return getattr(self, key)

    def conv(self, x: Any, name: str, stride: int = 1, padded: bool = True) -> Any:
        weight = self.weight(f"{name}.weight")
        bias = self.weight(f"{name}.bias") if self.has(f"{name}.bias") else None
        padding = [size // 2 if padded else 0 for size in weight.shape[2:]]
        return functional.conv2d(x, weight, bias, stride, padding)

    def norm(self, x: Any, name: str, epsilon: float = 1e-5) -> Any:
        parts = (
            self.weight(f"{name}.{p}") for p in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(x, *parts, eps=epsilon)

    def linear(self, x: Any, name: str) -> Any:
        return functional.linear(x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"))


def _vgg16(net: Network, x: Any) -> Any:
    index = 0
    for count in (2, 2, 3, 3, 3):
        for _ in range(count):
            x, index = net.conv(x, f"features.{index}").relu(), index + 2
        x, index = functional.max_pool2d(x, 2), index + 1
    x = net.linear(x.flatten(1), "classifier.0").relu()
    return net.linear(net.linear(x, "classifier.3").relu(), "classifier.6")


def _inception_v3(net: Network, x: Any) -> Any:
    def unit(x: Any, name: str, stride: int = 1, padded: bool = True) -> Any:
        x = net.conv(x, f"{name}.conv", stride, padded and stride == 1)
        return net.norm(x, f"{name}.bn", 1e-3).relu()

    def chain(x: Any, name: str, count: int, last_stride: int = 1) -> Any:
        for index in range(1, count + 1):
            x = unit(x, f"{name}_{index}", last_stride if index == count else 1)
        return x

    def forked(x: Any, name: str) -> list[Any]:
        return [unit(x, name + side) for side in "ab"]

    def mixed(x: Any, name: str, middle: list[Any]) -> Any:
        pooled = unit(functional.avg_pool2d(x, 3, 1, 1), f"{name}.branch_pool")
        return torch.cat([unit(x, f"{name}.branch1x1"), *middle, pooled], 1)

    def reduction(x: Any, *branches: Any) -> Any:
        return torch.cat([*branches, functional.max_pool2d(x, 3, 2)], 1)

    x = unit(unit(unit(x, "Conv2d_1a_3x3", 2), "Conv2d_2a_3x3", padded=False), "Conv2d_2b_3x3")
    x = unit(unit(functional.max_pool2d(x, 3, 2), "Conv2d_3b_1x1"), "Conv2d_4a_3x3", padded=False)
    x = functional.max_pool2d(x, 3, 2)
    for block in ("Mixed_5b", "Mixed_5c", "Mixed_5d"):
        x = mixed(
            x, block, [chain(x, f"{block}.branch5x5", 2), chain(x, f"{block}.branch3x3dbl", 3)]
        )
    x = reduction(x, unit(x, "Mixed_6a.branch3x3", 2), chain(x, "Mixed_6a.branch3x3dbl", 3, 2))
    for block in ("Mixed_6b", "Mixed_6c", "Mixed_6d", "Mixed_6e"):
        x = mixed(
            x, block, [chain(x, f"{block}.branch7x7", 3), chain(x, f"{block}.branch7x7dbl", 5)]
        )
    x = reduction(x, chain(x, "Mixed_7a.branch3x3", 2, 2), chain(x, "Mixed_7a.branch7x7x3", 4, 2))
    for block in ("Mixed_7b", "Mixed_7c"):
        single = forked(chain(x, f"{block}.branch3x3", 1), f"{block}.branch3x3_2")
        double = forked(chain(x, f"{block}.branch3x3dbl", 2), f"{block}.branch3x3dbl_3")
        x = mixed(x, block, single + double)
    return net.linear(x.mean((2, 3)), "fc")


def _reid_resnet50(net: Network, x: Any) -> Any:
    """Compute torchreid's resnet50, or its resnet50_fc512, whose last stage has a stride of 1."""
    has_neck = net.has("fc.0.weight")
    x = functional.max_pool2d(net.norm(net.conv(x, "conv1", 2), "bn1").relu(), 3, 2, 1)
    stages = (3, 1), (4, 2), (6, 2), (3, 1 if has_neck else 2)
    for stage, (count, first_stride) in enumerate(stages, 1):
        for block in range(count):
            name, stride, inner = f"layer{stage}.{block}", 1 if block else first_stride, x
            for index in (1, 2, 3):
                inner = net.conv(inner, f"{name}.conv{index}", stride if index == 2 else 1)
                inner = net.norm(inner, f"{name}.bn{index}")
                inner = inner.relu() if index < 3 else inner
            if not block:
                x = net.norm(net.conv(x, f"{name}.downsample.0", stride), f"{name}.downsample.1")
            x = (x + inner).relu()
    x = x.mean((2, 3))
    return net.norm(net.linear(x, "fc.0"), "fc.1").relu() if has_neck else x


_LAYERS = {"vgg16": _vgg16, "inception-v3": _inception_v3, "reid-resnet50": _reid_resnet50}
# torchvision's names for VGG's dense layers, by timm's. timm stores two of them as convolutions.
_DENSE = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}


def load_network(architecture: str, path: Path, output: str) -> Network:
    """Load a network. Any file but safetensors is a pickle, which the user must have trusted."""
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        saved = load_file(path)
    else:
        saved = torch.load(path, map_location="cpu", weights_only=False, encoding="latin1")
        saved = (
            saved.state_dict() if hasattr(saved, "state_dict") else saved.get("state_dict", saved)
        )
    weights = {}
    for name, value in saved.items():
        layer, _, part = name.removeprefix("module.").rpartition(".")
        value = value.flatten(1) if layer in _DENSE and part == "weight" else value
        weights[f"{_DENSE.get(layer, layer)}.{part}"] = value
    network: Network = Network(_LAYERS[architecture], weights, output).eval()
    return network
