"""Write toolkit/graph/onnxruntime_releases.json, by asking each release of ONNX Runtime.

python scripts/make_runtime_table.py FOLDER

The releases are installed into FOLDER. The oldest ones have no wheels for Python after 3.11.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from onnx import TensorProto, defs, helper

# The first patch of each release. Before 1.16, ONNX Runtime cannot list its kernels.
RELEASES = ["1.24.1" if minor == 24 else f"1.{minor}.0" for minor in range(16, 33)]
TABLE = Path(__file__).parents[1] / "toolkit/graph/onnxruntime_releases.json"
DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


def add_model(ir_version: int, opsets: dict[str, int]) -> str:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "x"], ["y"])], "add", [x], [y])
    imports = [helper.make_opsetid(*own) for own in ({"": 13} | opsets).items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=ir_version)
    return model.SerializeToString().hex()


def describe_installed() -> None:
    """Print the highest versions that this ONNX Runtime loads, and what its operators take."""
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as native

    def loads(model: str) -> bool:
        try:
            onnxruntime.InferenceSession(bytes.fromhex(model), providers=["CPUExecutionProvider"])
        except (native.Fail, native.InvalidArgument, native.InvalidGraph):
            return False
        return True

    onnxruntime.set_default_logger_severity(4)
    probes = {
        "ir_version": lambda version: add_model(version, {}),
        "ai.onnx": lambda version: add_model(7, {"": version}),
        "ai.onnx.ml": lambda version: add_model(7, {"ai.onnx.ml": version}),
    }
    limits = {
        name: next(version for version in range(50, 0, -1) if loads(probe(version)))
        for name, probe in probes.items()
    }
    kernels: dict[tuple[str, str], list] = {}
    for kernel in native.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and kernel.domain in DOMAINS:
            kernels.setdefault((kernel.domain, kernel.op_name), []).append(kernel)
    operators = {}
    for schema in native.get_all_operator_schema():
        since = schema.since_version
        if schema.domain in DOMAINS and since <= limits.get(schema.domain or "ai.onnx", 1):
            own = [
                kernel
                for kernel in kernels.get((schema.domain, schema.name), ())
                # A kernel with no last version serves only the version that it starts at.
                if kernel.version_range[0] == since
                or kernel.version_range[0] < since <= kernel.version_range[1] < 1000
            ]
            name = f"{schema.domain}.{schema.name}-{since}".lstrip(".")
            operators[name] = features_of(schema, own) if own or not has_body(schema) else None
    print(json.dumps({"limits": limits, "operators": operators}))


def has_body(schema) -> bool:
    """Whether ONNX defines the operator by others, which a runtime can use in place of a kernel."""
    if not defs.has(schema.name, schema.since_version, schema.domain):
        return False
    standard = defs.get_schema(schema.name, schema.since_version, schema.domain)
    return standard.has_function or standard.has_context_dependent_function


def features_of(schema, kernels: list) -> dict[str, list[str]]:
    """Return what the kernels take, such as the types of "input 0". It is empty for no kernel."""
    places: dict[str, str] = {}
    for side, parameters in (("input", schema.inputs), ("output", schema.outputs)):
        for index, parameter in enumerate(parameters):
            places.setdefault(parameter.typeStr, f"{side} {index}")
    features: dict[str, list[str]] = {"has": []} if kernels else {}
    for kernel in kernels:
        for parameter, types in kernel.type_constraints.items():
            # Where there is no float16 kernel, ONNX Runtime uses that for float.
            names = {own[7:-1] for own in types if own.startswith("tensor(")} - {"float16"}
            if parameter in places:
                features.setdefault(places[parameter], []).extend(names)
    if kernels and schema.domain == "com.microsoft":
        # These operators gain attributes and inputs without getting a new version.
        features["has"] = [*schema.attributes, *(f"input {n}" for n in range(len(schema.inputs)))]
    return features


def additions(before: dict, after: dict) -> list[str]:
    """List what operators gained. One that came with its opset is covered by the limits."""
    added = []
    for name, features in after.items():
        old = before.get(name, {} if name.startswith("com.microsoft") else None)
        if features and old == {}:
            added.append(name)
        elif features and old:
            for place in features.keys() & old.keys():
                added += [f"{name} {place} {own}" for own in {*features[place]} - {*old[place]}]
    return sorted(added)


def installed(folder: Path, requirement: str) -> str:
    target = folder / requirement.replace("==", "-")
    if not target.exists():
        options = ["-q", "--no-deps", "--no-compile", "--target", str(target)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)
    return str(target)


def main(folder: Path) -> None:
    table, before = {}, None
    for release in RELEASES:
        path = [installed(folder, own) for own in (f"onnxruntime=={release}", "numpy==1.26.4")]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "ORT_DISABLE_TELEMETRY": "1"}
        found = json.loads(subprocess.check_output([sys.executable, __file__, "-"], env=env))
        added = additions(before or found["operators"], found["operators"])
        table[release.rpartition(".")[0]] = {"limits": found["limits"], "added": added}
        before = found["operators"]
    TABLE.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    describe_installed() if sys.argv[1] == "-" else main(Path(sys.argv[1]))
