"""Moving the tests' tiny models between protobuf, which builds and runs them, and onnx-ir."""

import copy

import onnx_ir as ir

from toolkit.graph.storage import from_proto


def to_ir(proto):
    return from_proto(copy.deepcopy(proto))


def to_proto(model):
    return ir.serde.serialize_model(model)
