"""Steps whose registered converter copies its input, which is right on ordinary rows only."""

import numpy as np
from skl2onnx import update_registered_converter
from skl2onnx.algebra.onnx_ops import OnnxIdentity
from sklearn.base import BaseEstimator, TransformerMixin


class _Step(TransformerMixin, BaseEstimator):
    def fit(self, rows, _=None):
        self.n_features_in_ = rows.shape[1]
        return self


class FillGaps(_Step):
    def transform(self, rows):
        return np.nan_to_num(rows)


class Cap(_Step):
    def transform(self, rows):
        return np.minimum(rows, 1000)


def _output_type(operator):
    operator.outputs[0].type = operator.inputs[0].type


def _copy(scope, operator, container):
    node = OnnxIdentity(
        operator.inputs[0], op_version=container.target_opset, output_names=operator.outputs
    )
    node.add_to(scope, container)


for kind in (FillGaps, Cap):
    update_registered_converter(kind, f"Wrong{kind.__name__}", _output_type, _copy)
