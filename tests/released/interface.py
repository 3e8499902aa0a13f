"""List the public interface of the toolkit that is imported, one fact on each line.

To record a release, run this with that release first on the path:

    PYTHONPATH=RELEASE:. python -P tests/released/interface.py > tests/released/COMMIT.txt
"""

import dataclasses
import inspect
import json
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import click
from click.testing import CliRunner

import toolkit
from tests import tiny
from tests.serving.servers import ANY_PORTS, ask
from toolkit.cli.main import cli

DOCUMENTED = ("data.Columns", "hardware.detect", "hardware.pin", "hardware.plan_layout")
# The keywords that docs/python.md names and that a signature may hide in `**options`.
KEYWORDS = {
    **dict.fromkeys(["task", "labels", "input_name", "output_name", "preprocess", "max_length"]),
    **dict.fromkeys(["revision", "weights", "features", "calibration", "columns", "label_map"]),
    **dict.fromkeys(["prune", "prune_by", "recipe", "variant", "backend", "target", "base_image"]),
    **dict.fromkeys(["image", "cpus", "cpuset", "numa_node", "memory", "namespace", "price"]),
    **{"data_volume": None, "shapes": {}, "trust_pickle": False, "container": False, "kube": False},
}
# These objects' keys are data, such as the names of packages.
DATA_KEYS = ("env", "versions", "build", "files", "numa_cpus")


def works_without_value(command, spelling):
    try:
        command.make_context(command.name, [spelling])
    except click.UsageError as error:
        return not isinstance(error, click.BadOptionUsage)
    return True


def command_options():
    context = click.Context(cli)
    for name in cli.list_commands(context):
        command = cli.get_command(context, name)
        for option in (own for own in command.params if isinstance(own, click.Option)):
            for spelling in (*option.opts, *option.secondary_opts):
                if option.is_flag or works_without_value(command, spelling):
                    yield f"option: toolkit {name} {spelling}"
                if not option.is_flag:
                    yield f"option: toolkit {name} {spelling} VALUE"


def parameters(name, function):
    for position, own in enumerate(inspect.signature(function).parameters.values()):
        if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY):
            yield f"keyword: {name}({own.name}=)"
        if own.kind == own.POSITIONAL_OR_KEYWORD:
            yield f"position: {name}({own.name}) at {position}"
        if isinstance(own.default, bool | int | float | str):
            yield f"default: {name}({own.name}={own.default!r})"


def signatures():
    for name in (*toolkit.__all__, *DOCUMENTED):
        module, _, attribute = f"toolkit.{name}".rpartition(".")
        yield from parameters(name, getattr(import_module(module), attribute))


def accepted_keywords(project, folder):
    """A keyword is accepted if, with it, a call gets as far as looking for the model."""
    missing = str(folder / "missing.onnx")
    calls = {
        name: partial(getattr(toolkit, name), missing)
        for name in ("get", "load", "bench", "dockerfile")
    }
    calls |= {
        "build": partial(toolkit.build, missing, context=folder / "context"),
        "evaluate": partial(toolkit.evaluate, missing, project.data),
        "tune": partial(toolkit.tune, missing, project.data),
        "kube": partial(toolkit.kube, missing, image="model:1"),
        "pipeline": partial(toolkit.pipeline, "image-classification", missing),
        "Server": partial(toolkit.Server, [missing], **ANY_PORTS),
    }
    for name, call in calls.items():
        for keyword, value in KEYWORDS.items():
            try:
                call(**{keyword: value})
            except (TypeError, toolkit.ToolkitError) as error:
                if "missing.onnx" in str(error):
                    yield f"keyword: {name}({keyword}=)"


def json_keys(place, value):
    if isinstance(value, list):
        for item in value:
            yield from json_keys(f"{place}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"key: {place}.{key}"
            if key not in DATA_KEYS:
                yield from json_keys(f"{place}.{key}", item)


def attributes(place, value, depth=3):
    """The public attributes and methods of a returned object, and of the records inside it."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from attributes(f"{place}[]", item, depth)
    elif depth and type(value).__module__.startswith("toolkit."):
        fields = (
            [own.name for own in dataclasses.fields(value)]
            if dataclasses.is_dataclass(value)
            else []
        )
        for name in fields:
            if not name.startswith("_"):
                yield f"attribute: {place}.{name}"
                yield from attributes(f"{place}.{name}", getattr(value, name), depth - 1)
        if "." not in place:
            for name, member in vars(type(value)).items():
                if not name.startswith("_") or name in ("__call__", "__enter__", "__fspath__"):
                    yield f"attribute: {place}.{name}"
                    if inspect.isfunction(member):
                        yield from parameters(f"{place}.{name}", member)


def results(project, folder):
    bundle = toolkit.get(
        project.model, variant="int8", calibration=project.data, **project.description
    )
    plain = toolkit.get(project.model, variant="float", **project.description)
    timed = toolkit.bench(plain, variant="float", batch=[1, 2], duration=0.05, profile=True)
    scored = toolkit.evaluate(bundle, project.data, baseline=plain)
    returned = {
        "detect()": toolkit.detect(),
        "setup()": toolkit.setup(["onnxruntime"], dry_run=True),
        "get()": bundle,
        "bench()": timed,
        "evaluate()": scored,
        "tune()": toolkit.tune(
            bundle, project.data, backend="onnxruntime", output=folder / "tuned", budget=60
        ),
        "compare()": toolkit.compare(scored, scored),
    }
    for name, result in returned.items():
        yield from attributes(name, result)
        yield from json_keys(name, json.loads(json.dumps(result.to_json())))
    for words in (["list"], ["clean", "--dry-run"], ["run", bundle.path, project.data]):
        ran = CliRunner().invoke(cli, [*map(str, words), "--json"])
        yield from json_keys(f"toolkit {words[0]}", json.loads(ran.stdout))
    with toolkit.load(plain) as model:
        yield from attributes("load()", model)
    with toolkit.pipeline("image-classification", plain) as pipeline:
        yield from attributes("pipeline()", pipeline)
    with toolkit.Server([plain], name="m", **ANY_PORTS) as server:
        yield from attributes("Server()", server)
        for path, methods in ask(server.url, "/openapi.json")[1]["paths"].items():
            yield from (f"route: {method.upper()} {path}" for method in methods)
        for path in ("/v2", "/v2/models/m", "/v2/models/m/config", "/v2/models/m/stats"):
            yield from json_keys(f"GET {path} ", ask(server.url, path)[1])


def interface(folder):
    project = tiny.colour_project(folder)
    return {
        *command_options(),
        *signatures(),
        *accepted_keywords(project, folder),
        *results(project, folder),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*sorted(interface(Path(scratch))), sep="\n")
