"""Importing a frozen graph, SavedModel or Keras file as a Bundle, and converting that to ONNX.

This runs in the tensorflow build. Each kind of file becomes a frozen graph that has only the wanted
inputs and outputs.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.backends.checks.loading import blaming_the_model
from toolkit.bundle import MODEL_FILES, SAVED_MODEL_FILE, Bundle, TensorSpec
from toolkit.convert.describe import Description
from toolkit.convert.importing import import_native, unconvertible
from toolkit.convert.tensorflow import MAX_FROZEN_BYTES
from toolkit.convert.tensorflow.keras_files import KERAS_SUFFIXES, load_keras
from toolkit.errors import InputError, explain, first_words, suggest

_OPSET = 18
_KEEP_VALUES = ("Identity", "Reshape", "Squeeze", "Cast")


def import_tensorflow(
    path: Path,
    folder: Path,
    description: Description,
    variant: str,
    trusted: bool,
    keras_2: Path | None = None,
) -> Bundle:
    """Make a Bundle in `folder` of a user's TensorFlow model."""
    from toolkit.backends.formats import frozen_graphs as graphs

    with blaming_the_model(f"load {path}"):
        if path.is_dir() and _is_saved_model(path):
            definition = _freeze(*_serving_function(path), path)
        elif path.suffix.lower() in KERAS_SUFFIXES:
            definition = _freeze(*_keras_function(load_keras(path, trusted, keras_2)), path)
        else:
            definition = graphs.parse_graph(path / SAVED_MODEL_FILE if path.is_dir() else path)
        definition, end = _select_subgraph(definition, description)
        graphs.check_operators(definition, str(path))
        graph = graphs.imported(definition)
    write_graph(folder, definition)
    inputs = [
        _input_spec(graph.get_operation_by_name(name))
        for name in graphs.placeholders_of(definition)
    ]
    outputs = map(graph.get_operation_by_name, graphs.ends_of(definition))
    scores = [index for index, output in enumerate(outputs) if _gives_probabilities(output)]
    model, described = folder / MODEL_FILES["tensorflow"], replace(description, output_name=end)
    return import_native(
        path, model, "tensorflow", inputs, described, variant=variant, scores=scores
    )


def write_graph(folder: Path, definition: Any) -> None:
    """Write a frozen graph, and a copy with a signature that makes the folder a SavedModel too."""
    import tensorflow as tf
    from tensorflow.core.protobuf import saved_model_pb2

    from toolkit.backends.formats import frozen_graphs as graphs

    (folder / MODEL_FILES["tensorflow"]).write_bytes(definition.SerializeToString())
    graph = graphs.imported(definition)
    saved = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add(graph_def=definition)
    meta.meta_info_def.tags.append("serve")
    inputs, outputs = (
        {name: graph.get_tensor_by_name(f"{name}:0") for name in names}
        for names in (graphs.placeholders_of(definition), graphs.ends_of(definition))
    )
    with graph.as_default():
        signature = tf.compat.v1.saved_model.predict_signature_def(inputs, outputs)
    meta.signature_def["serving_default"].CopyFrom(signature)
    (folder / SAVED_MODEL_FILE).write_bytes(saved.SerializeToString())


def _is_saved_model(folder: Path) -> bool:
    """Whether the folder is a SavedModel. AMD's server keeps a frozen graph under the same name.

    A frozen graph starts with the tag of a node, and a SavedModel with that of its version.
    """
    with (folder / SAVED_MODEL_FILE).open("rb") as stream:
        return stream.read(1) != b"\n"


def _serving_function(folder: Path) -> tuple[Any, Any]:
    """Return the serving function, and the object that keeps its variables alive."""
    import tensorflow as tf
    from tensorflow.python.saved_model import loader_impl

    from toolkit.backends.formats.frozen_graphs import check_operators

    metas = loader_impl.parse_saved_model(str(folder)).meta_graphs
    # Loading a SavedModel runs some of its operators, so they are checked first.
    for meta in metas:
        check_operators(meta.graph_def, str(folder), is_saved_model=True)
    loaded = tf.saved_model.load(str(folder), tags=["serve"] if len(metas) > 1 else None)
    signatures = dict(loaded.signatures)
    if "serving_default" not in signatures and len(signatures) != 1:
        raise InputError(
            f"{folder} has no signature serving_default, but {', '.join(signatures) or 'none'}.",
            "Save it with that signature.",
        )
    return signatures.get("serving_default") or next(iter(signatures.values())), loaded


def _keras_function(model: Any) -> tuple[Any, Any]:
    """Return a function that calls a Keras model, and the model, which owns its variables."""
    import tensorflow as tf

    specs = {own.name: tf.TensorSpec(own.shape, own.dtype, own.name) for own in model.inputs}
    # Keras 3 and Keras 2 keep the nesting of the inputs under different names.
    nesting = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    is_keyed = isinstance(nesting, Mapping)

    def call(**given: Any) -> dict[str, Any]:
        ordered = [given[name] for name in specs]
        if is_keyed:
            ordered = tf.nest.pack_sequence_as(nesting, ordered)
        found = model(ordered[0] if len(specs) == 1 and not is_keyed else ordered, training=False)
        if isinstance(found, Mapping):
            return dict(found)
        names = getattr(model, "output_names", None) or [model.layers[-1].name]
        return dict(zip(names, tf.nest.flatten(found), strict=True))

    return tf.function(call).get_concrete_function(**specs), model


def _freeze(function: Any, _owner: Any, path: Path) -> Any:
    """Return a function's graph with constants for its variables, named as in its signature."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    if len(function.captured_inputs) > len(function.variables) and any(
        "Table" in operation.type for operation in function.graph.get_operations()
    ):
        raise InputError(
            f"{path} has a lookup table, which cannot be frozen.", "Export it without."
        )
    _check_size(function.variables, path)
    frozen = convert_variables_to_constants_v2(
        function, lower_control_flow=False, aggressive_inlining=True
    )
    keys = list(function._arg_keywords)
    with tf.Graph().as_default() as graph:
        fed = {
            own.name: tf.compat.v1.placeholder(own.dtype, own.shape, _node_name(key))
            for key, own in zip(keys, frozen.inputs, strict=False)
        }
        # The outputs get their names first, as an inner node could otherwise take one.
        names = [graph.unique_name(_node_name(key)) for key in sorted(function.structured_outputs)]
        ends = tf.graph_util.import_graph_def(
            frozen.graph.as_graph_def(), fed, [own.name for own in frozen.outputs], "model"
        )
        for name, end in zip(names, ends, strict=True):
            tf.identity(end, f"{name}/")
    return _extract(graph.as_graph_def(), names)


def _check_size(variables: Sequence[Any], path: Path) -> None:
    """Refuse a model that is too large to freeze, before TensorFlow crashes in trying."""
    size = sum((variable.shape.num_elements() or 0) * variable.dtype.size for variable in variables)
    if size > MAX_FROZEN_BYTES:
        first_step = "Convert" if path.is_dir() else "Write a SavedModel with model.export, convert"
        raise InputError(
            f"{path} has {size / 1e9:.1f} GB of weights, and a frozen TensorFlow graph holds at "
            "most 2 GiB.",
            f"{first_step} it with `python -m tf2onnx.convert --large_model --saved-model FOLDER "
            "--output model.zip`, which needs NumPy 1, and give toolkit that zip.",
        )


def _node_name(key: str) -> str:
    return re.sub(r"^[^A-Za-z0-9.]|[^\w./-]", "x", key, flags=re.ASCII)


def _select_subgraph(definition: Any, description: Description) -> tuple[Any, str | None]:
    """Return the graph between the input and the output that the user named, and that output."""
    import tensorflow as tf

    from toolkit.backends.formats import frozen_graphs as graphs

    nodes = {node.name: node for node in definition.node}
    usual = {"input": graphs.placeholders_of(definition), "output": graphs.ends_of(definition)}

    def find_node(name: str, side: str) -> Any:
        if node := nodes.get(graphs.node_of(name)):
            return node
        near = suggest(name, (own.name for own in definition.node if own.op != "Const"))
        hint = f"Its {side}s are {', '.join(usual[side][:12])}."
        raise InputError(
            f"The model has no layer named {name!r}.",
            f"{hint} {near}" if near.startswith("Did you") else hint,
        )

    ends, end = usual["output"], None
    if description.output_name:
        end = find_node(description.output_name, "output").name
        if description.output_name.partition(":")[2] not in ("", "0"):
            identity = definition.node.add(op="Identity", input=[description.output_name])
            dtype = _find_tensor(definition, description.output_name).dtype
            identity.attr["T"].type = dtype.as_datatype_enum
            end = identity.name = description.output_name.replace(":", "_")
        ends = [end]
    fed = [name for name in (description.input_name, *description.shapes) if name]
    for node in (find_node(name, "input") for name in fed):
        if node.op not in graphs.PLACEHOLDERS:
            tensor = _find_tensor(definition, f"{node.name}:0")
            with tf.Graph().as_default():
                node.CopyFrom(
                    tf.compat.v1.placeholder(tensor.dtype, tensor.shape, node.name).op.node_def
                )
    for node in definition.node:
        node.device = ""
    definition = _extract(definition, ends)
    if not graphs.placeholders_of(definition):
        raise InputError("The graph's outputs depend on no input.", "Name one with --input-name.")
    return definition, end


def _find_tensor(definition: Any, name: str) -> Any:
    from toolkit.backends.formats.frozen_graphs import imported, node_of

    return imported(_extract(definition, [node_of(name)])).get_tensor_by_name(name)


def _extract(definition: Any, ends: Sequence[str]) -> Any:
    """Return the graph without the nodes and functions that `ends` do not depend on."""
    import tensorflow as tf

    kept = tf.compat.v1.graph_util.extract_sub_graph(definition, list(ends))
    if not any(
        value.HasField("func") or value.list.func for n in kept.node for value in n.attr.values()
    ):
        kept.ClearField("library")
    return kept


def _input_spec(placeholder: Any) -> TensorSpec:
    tensor = placeholder.outputs[0]
    if not tensor.dtype.is_numpy_compatible or tensor.dtype.name == "string":
        raise InputError(
            f"The model's {placeholder.name!r} is not a tensor of numbers.",
            "Name a later layer with --input-name, or export it with numeric inputs.",
        )
    sizes = enumerate(tensor.shape.as_list() if tensor.shape.rank else ())
    shape = tuple(size or ("?" if axis else "batch") for axis, size in sizes)
    return TensorSpec(name=placeholder.name, dtype=tensor.dtype.name, shape=shape)


def _gives_probabilities(operation: Any) -> bool:
    while operation.type in _KEEP_VALUES:
        operation = operation.inputs[0].op
    return operation.type in ("Softmax", "Sigmoid")


def tensorflow_to_onnx(bundle: Bundle, output: Path) -> None:
    """Write a TensorFlow Bundle's model as ONNX, with the same names for inputs and outputs."""
    import onnx_ir as ir
    import tf2onnx

    from toolkit.backends.formats.frozen_graphs import read_graph
    from toolkit.graph.storage import from_proto, save_model

    info, definition = bundle.info, read_graph(bundle.model_path)
    inputs, outputs = ([f"{spec.name}:0" for spec in own] for own in (info.inputs, info.outputs))
    shapes = {f"{s.name}:0": [s.fixed(axis) for axis in range(len(s.shape))] for s in info.inputs}
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    try:
        proto, _ = tf2onnx.convert.from_graph_def(
            definition,
            input_names=inputs,
            output_names=outputs,
            opset=_OPSET,
            shape_override=shapes,
        )
    except Exception as error:
        raise explain(error) or unconvertible(info, first_words(error)) from error
    model = from_proto(proto)
    values = ir.convenience.create_value_mapping(model.graph)
    for name in values.keys() & {*inputs, *outputs}:
        values[name].name = name.removesuffix(":0")
    save_model(model, output)
