"""An image's software bill of materials, in CycloneDX 1.6."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from packaging.utils import parse_wheel_filename

from toolkit import __version__
from toolkit.bundle import Accuracy
from toolkit.bundle.evidence import drop_unit
from toolkit.deploy.contents import Alternative, ImageSpec, names_of
from toolkit.deploy.wheels import metadata_of, wheels_in
from toolkit.files import file_digest

_Component = dict[str, Any]

_IMAGE = "image"


def bill_of_materials(
    name: str, digest: str | None, wheels: Sequence[tuple[ImageSpec, Path]]
) -> dict[str, Any]:
    """Describe an image. `wheels` has the description and the wheels' folder of each platform."""
    components: dict[str, _Component] = {}
    for spec, folder in wheels:
        for found in _components(spec, folder):
            # What several platforms share is listed once.
            own = components.setdefault(found["bom-ref"], found)
            added = [*found.get("properties", ()), *_properties(platform=spec.platform)]
            known = own.setdefault("properties", [])
            known += [item for item in added if item not in known]
    image: _Component = {"type": "container", "bom-ref": _IMAGE, "name": name}
    if digest:
        image |= {"version": digest, "hashes": _hashes(digest.removeprefix("sha256:"))}
    tool = {"type": "application", "name": "toolkit", "version": __version__}
    return {
        "$schema": "http://cyclonedx.org/schema/bom-1.6.schema.json",
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid4().urn,
        "version": 1,
        "metadata": {
            "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
            "tools": {"components": [tool]},
            "component": image,
        },
        "components": list(components.values()),
        "dependencies": [{"ref": _IMAGE, "dependsOn": list(components)}],
        # The system's packages are not listed one by one.
        "compositions": [{"aggregate": "incomplete", "assemblies": [_IMAGE]}],
    }


def _components(spec: ImageSpec, wheels: Path) -> Iterator[_Component]:
    for model in spec.models:
        for choice, own in zip(spec.choices_of(model).choices, model.alternatives, strict=True):
            yield _model(model.name, own, spec.bundle_folder(model, choice))
    yield from map(_package, wheels_in(wheels).values())
    code = {"name": "cpu-inference-toolkit", "version": __version__}
    yield {"type": "application", "bom-ref": "toolkit", **code, **_licenses("Apache-2.0")}
    yield {"type": "container", "bom-ref": "base", "name": spec.base_image}


def _package(wheel: Path) -> _Component:
    name, version, *_ = parse_wheel_filename(wheel.name)
    fields = metadata_of(wheel)
    classifiers = [own for own in fields.get_all("Classifier", []) if own.startswith("License ::")]
    # The License field often holds a licence's whole text.
    stated = str(fields["License-Expression"] or fields["License"] or "").strip()
    names = [own.rpartition(":: ")[2] for own in classifiers] or stated.splitlines()[:1]
    return {
        "type": "library",
        "bom-ref": wheel.name,
        "name": name,
        "version": str(version),
        "purl": f"pkg:pypi/{name}@{quote(str(version))}",
        "hashes": _hashes(file_digest(wheel)),
        **_licenses(stated, names),
    }


def _model(name: str, own: Alternative, folder: str) -> _Component:
    info, source = own.bundle.info, own.bundle.info.source
    card: dict[str, Any] = {"modelParameters": {"task": info.task}} if info.task else {}
    if info.accuracy:
        card["quantitativeAnalysis"] = {"performanceMetrics": _metrics(info.accuracy)}
    properties = _properties(
        variant=info.variant,
        backend=own.backend.name,
        path=folder,
        bundle=own.bundle.checksum,
        source=source.name,
        revision=source.revision,
        accuracy=str(info.accuracy or "not measured"),
    )
    return {
        "type": "machine-learning-model",
        "bom-ref": (reference := f"{folder}@{own.bundle.checksum[:16]}"),
        "name": name,
        "version": info.variant,
        "hashes": _hashes(info.model_digest),
        **_licenses(source.license or "", [source.license] if source.license else ()),
        "modelCard": card,
        "properties": properties
        + [p for n in names_of(own.targets) for p in _properties(target=n)],
        "components": [
            {"type": "file", "bom-ref": f"{reference}/{file}", "name": file, "hashes": _hashes(sha)}
            for file, sha in info.files.items()
        ],
    }


def _metrics(accuracy: Accuracy) -> list[Mapping[str, Any]]:
    data = f"{accuracy.samples} samples of {accuracy.data}"
    interval = {"lowerBound": str(accuracy.drop_low), "upperBound": str(accuracy.drop_high)}
    drop = f"{accuracy.metric}: drop against float, in {drop_unit(accuracy.metric)}"
    return [
        {"type": accuracy.metric, "value": str(accuracy.value), "slice": data},
        {"type": drop, "value": str(accuracy.drop), "slice": data, "confidenceInterval": interval},
    ]


def _licenses(stated: str, names: Sequence[str] = ()) -> _Component:
    """Give an SPDX expression where `stated` is one, and otherwise the licences' `names`."""
    with suppress(InvalidLicenseExpression):
        return {"licenses": [{"expression": canonicalize_license_expression(stated)}]}
    return {"licenses": [{"license": {"name": name[:200]}} for name in names]} if names else {}


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}]


def _properties(**values: str | None) -> list[dict[str, str]]:
    return [{"name": f"toolkit:{name}", "value": own} for name, own in values.items() if own]
