"""Finding the oldest ONNX Runtime that loads a model.

The opset alone does not decide that: a release may lack a kernel, or one of a kernel's types.
`scripts/make_runtime_table.py` writes what each release added, by asking the releases themselves.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from toolkit.bundle import Bundle, write_info
from toolkit.graph.element_types import TYPE_NAMES, element_types, schema_of
from toolkit.graph.onnx_files import parse_model

_STANDARD = "ai.onnx"
# Earlier releases abort as they fuse such a node with an Add before it. No kernel list shows that.
_NO_BIAS, _NO_BIAS_RELEASE = "LayerNormalization without a bias", "1.19"


@dataclass(frozen=True)
class Requirement:
    """The oldest release of ONNX Runtime that loads a model, and what it lacks before that."""

    release: str
    cause: str
    # The version of the standard operators, if the model uses them.
    opset: int | None

    def is_newer_than(self, release: str) -> bool:
        return _minor(self.release) > _minor(release)


@cache
def releases() -> dict[str, Any]:
    """Return each release's `limits`, and what it `added` to its operators, oldest first."""
    table: dict[str, Any] = json.loads(
        Path(__file__).with_name("onnxruntime_releases.json").read_bytes()
    )
    return table


def first_release_with(limit: str, version: int) -> str:
    """Return the first release that takes this version of a domain's operators, or of the IR."""
    takers = (name for name, own in releases().items() if own["limits"].get(limit, 1) >= version)
    return next(takers, f"1.{_minor([*releases()][-1]) + 1}")


def limits_of(opset: int) -> tuple[int, dict[str, int]]:
    """Return the IR version and each domain's opset in the first ONNX that had `opset`."""
    rows = (row for row in onnx.helper.VERSION_TABLE if row[2] <= opset)
    _, ir_version, _, ml_opset, *_ = max(rows, key=lambda row: row[2])
    return ir_version, {"": opset, _STANDARD: opset, "ai.onnx.ml": ml_opset}


def is_within(path: Path, opset: int) -> bool:
    """Whether an ONNX file has no version that is newer than those that go with `opset`."""
    model, (ir_version, limits) = parse_model(path), limits_of(opset)
    return model.ir_version <= ir_version and all(
        own.version <= limits.get(own.domain, own.version) for own in model.opset_import
    )


def requirement_of(paths: Iterable[Path]) -> Requirement:
    """Return what it takes to load all of these ONNX files."""
    added = {feature: name for name, own in releases().items() for feature in own["added"]}
    added[_NO_BIAS] = _NO_BIAS_RELEASE
    needs, opsets = [], []
    for model in map(parse_model, paths):
        versions = {entry.domain or _STANDARD: entry.version for entry in model.opset_import}
        opsets += [versions[_STANDARD]] if _STANDARD in versions else []
        for limit, version in (*versions.items(), ("ir_version", model.ir_version)):
            if limit in (_STANDARD, "ai.onnx.ml", "ir_version"):
                needs.append((first_release_with(limit, version), f"{limit} {version}"))
        features = [*_features(model.graph.node, versions, element_types(model))]
        for function in model.functions:
            features += _features(function.node, versions, {})
        needs += [(added[feature], words) for feature, words in features if feature in added]
    release, cause = max(needs, key=lambda need: _minor(need[0]))
    return Requirement(release, cause, max(opsets, default=None))


def state_requirement(bundle: Bundle) -> Bundle:
    """Write the opset and the oldest runtime into a Bundle that is still being made."""
    found = requirement_of(bundle.path / name for name in bundle.info.onnx_files)
    info = bundle.info.needing(found.release, found.opset)
    write_info(bundle.path, info)
    return Bundle(bundle.path, info)


def _minor(release: str) -> int:
    return int(release.split(".")[1])


def _features(
    nodes: Iterable[onnx.NodeProto], versions: Mapping[str, int], types: Mapping[str, int]
) -> Iterator[tuple[str, str]]:
    """Yield what the nodes ask of a runtime, as the table names it and in words."""
    for node in nodes:
        domain = "" if node.domain == _STANDARD else node.domain
        version = versions.get(domain or _STANDARD, 1)
        schema = schema_of(node.op_type, version, domain)
        operator = f"{domain}.{node.op_type}".lstrip(".")
        key = f"{operator}-{schema.since_version if schema else 1}"
        yield key, operator if domain else f"{operator} of opset {version}"
        if operator == "LayerNormalization" and len(node.input) < 3:
            yield _NO_BIAS, _NO_BIAS
        for attribute in node.attribute:
            yield f"{key} has {attribute.name}", f"{operator} with {attribute.name}"
            if attribute.HasField("g"):
                yield from _features(attribute.g.node, versions, types)
        for side, names in (("input", node.input), ("output", node.output)):
            for index in (index for index, name in enumerate(names) if name):
                kind = TYPE_NAMES.get(types.get(names[index], 0))
                yield f"{key} has {side} {index}", f"{operator} with {index + 1} {side}s"
                yield f"{key} {side} {index} {kind}", f"{operator} of opset {version} on {kind}"
