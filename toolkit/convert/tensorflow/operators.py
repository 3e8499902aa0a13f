"""ONNX operators in TensorFlow. Each takes the node's attributes, and then its inputs."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

_Attributes = dict[str, Any]
_Operator = Callable[..., Any]


def _padded(attrs: _Attributes, x: Any, kernel: Any, fill: float | None) -> tuple[Any, str]:
    """Return the image and TensorFlow's padding mode. With no `fill`, padding must not count."""
    if len(kernel) != 2 or attrs.get("ceil_mode"):
        raise ValueError("only two-dimensional windows without ceil_mode have a TensorFlow form")
    if attrs.get("auto_pad") == "SAME_UPPER":
        return x, "SAME"
    pads = attrs.get("pads", [0] * 4)
    if not any(pads):
        return x, "VALID"
    steps = [*attrs.get("strides", ()), *attrs.get("dilations", ())]
    is_same = set(steps) <= {1} and [2 * own + 1 for own in pads] == [*kernel, *kernel]
    if fill is None or (is_same and attrs.get("count_include_pad") != 1):
        return x, "SAME"
    return tf.pad(x, [(0, 0), pads[0::2], pads[1::2], (0, 0)], constant_values=fill), "VALID"


def _conv(attrs: _Attributes, x: Any, weights: Any, bias: Any = None) -> Any:
    x, padding = _padded(attrs, x, weights.shape[2:], 0)
    groups, filters = attrs.get("group", 1), np.transpose(weights, (2, 3, 1, 0))
    steps = [1, *attrs.get("strides", (1, 1)), 1]
    rates = list(attrs.get("dilations", (1, 1)))
    if groups > 1 and weights.shape[1] == 1:
        filters = filters.reshape(*filters.shape[:2], groups, -1)
        result = tf.nn.depthwise_conv2d(x, filters, steps, padding, dilations=rates)
    elif groups > 1:
        parts = zip(tf.split(x, groups, 3), np.split(filters, groups, 3), strict=True)
        result = tf.concat(
            [tf.nn.conv2d(*own, steps, padding, dilations=rates) for own in parts], 3
        )
    else:
        result = tf.nn.conv2d(x, filters, steps, padding, dilations=rates)
    return result if bias is None else tf.nn.bias_add(result, bias)


def _max_pool(attrs: _Attributes, x: Any) -> Any:
    # After a ReLU, padding with zeros gives the same result, and is faster.
    x, padding = _padded(attrs, x, attrs["kernel_shape"], 0 if x.op.type == "Relu" else -math.inf)
    return tf.nn.max_pool2d(x, attrs["kernel_shape"], attrs.get("strides", 1), padding)


def _average_pool(attrs: _Attributes, x: Any) -> Any:
    fill = 0 if attrs.get("count_include_pad") else None
    x, padding = _padded(attrs, x, attrs["kernel_shape"], fill)
    return tf.nn.avg_pool2d(x, attrs["kernel_shape"], attrs.get("strides", 1), padding)


def _batch_norm(attrs: _Attributes, x: Any, gain: Any, shift: Any, mean: Any, variance: Any) -> Any:
    factor = gain / np.sqrt(variance + np.float32(attrs.get("epsilon", 1e-5)))
    return x * factor + (shift - mean * factor)


def _layer_norm(attrs: _Attributes, x: Any, gain: Any, shift: Any = None) -> Any:
    axes = list(range(attrs.get("axis", -1) % len(x.shape), len(x.shape)))
    # With tf.nn.batch_normalization here, oneDNN would rewrite it and change the outputs.
    centred = x - tf.reduce_mean(x, axes, True)
    variance = tf.reduce_mean(tf.square(centred), axes, True)
    result = centred * tf.math.rsqrt(variance + attrs.get("epsilon", 1e-5)) * gain
    return result if shift is None else result + shift


def _add(_: _Attributes, a: Any, b: Any) -> Any:
    """Add two tensors. A bias becomes BiasAdd, the only form that is fused with a matmul."""
    is_bias = isinstance(b, np.ndarray) and b.ndim == 1 and b.dtype.kind == "f" and b.size > 1
    return (
        tf.nn.bias_add(a, b)
        if is_bias and len(a.shape) > 1 and a.shape[-1] == b.size
        else tf.add(a, b)
    )


def _divide(_: _Attributes, a: Any, b: Any) -> Any:
    return tf.truediv(a, b) if tf.as_dtype(a.dtype).is_floating else tf.truncatediv(a, b)


def _clip(attrs: _Attributes, x: Any, low: Any = None, high: Any = None) -> Any:
    low, high = attrs.get("min", low), attrs.get("max", high)
    if isinstance(low, float | np.ndarray) and (low, high) == (0, 6):
        return tf.nn.relu6(x)
    x = x if low is None else tf.maximum(x, low)
    return x if high is None else tf.minimum(x, high)


def _matmul(_: _Attributes, a: Any, b: Any) -> Any:
    if isinstance(b, np.ndarray) and b.ndim == 2 and len(a.shape) > 2:
        return tf.tensordot(a, b, 1)
    return tf.matmul(a, b)


def _gemm(attrs: _Attributes, a: Any, b: Any, c: Any = None) -> Any:
    b = (b.T if isinstance(b, np.ndarray) else tf.transpose(b)) if attrs.get("transB") else b
    result = tf.matmul(a, b * attrs.get("alpha", 1), transpose_a=bool(attrs.get("transA")))
    return result if c is None else _add(attrs, result, c * attrs.get("beta", 1))


def _attention(attrs: _Attributes, query: Any, key: Any, value: Any, mask: Any = None) -> Any:
    if attrs.get("is_causal") or attrs.get("q_num_heads") != attrs.get("kv_num_heads"):
        raise ValueError("causal or grouped attention has no TensorFlow form here")
    heads = attrs.get("q_num_heads") if len(query.shape) == 3 else None

    def by_head(x: Any) -> Any:
        size = tf.shape(x)
        return tf.transpose(tf.reshape(x, [size[0], size[1], heads, -1]), (0, 2, 1, 3))

    width = value.shape[-1]
    query, key, value = map(by_head, (query, key, value)) if heads else (query, key, value)
    scale = attrs.get("scale") or tf.math.rsqrt(tf.cast(tf.shape(query)[-1], query.dtype))
    scores = tf.matmul(query, key, transpose_b=True) * scale
    if mask is not None:
        scores = tf.where(mask, scores, scores.dtype.min) if mask.dtype == bool else scores + mask
    result = tf.matmul(tf.nn.softmax(scores), value)
    if not heads:
        return result
    size = tf.shape(result)
    return tf.reshape(tf.transpose(result, (0, 2, 1, 3)), [size[0], size[2], width or -1])


def _reshape(attrs: _Attributes, x: Any, shape: Any) -> Any:
    if isinstance(shape, np.ndarray) and not attrs.get("allowzero"):
        shape = [size or tf.shape(x)[axis] for axis, size in enumerate(shape.tolist())]
    return tf.reshape(x, shape)


def _slice(
    _: _Attributes, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Any:
    index: list[Any] = [slice(None)] * len(x.shape)
    for position, axis in enumerate(range(starts.shape[0]) if axes is None else axes):
        bounds = (starts[position], ends[position], 1 if steps is None else steps[position])
        index[axis] = slice(*(tf.cast(own, tf.int64) for own in bounds))
    return tf.convert_to_tensor(x)[tuple(index)]


def _gather(attrs: _Attributes, x: Any, indices: Any) -> Any:
    axis = attrs.get("axis", 0)
    size = tf.cast(tf.shape(x)[axis], indices.dtype)
    return tf.gather(x, tf.where(indices < 0, indices + size, indices), axis=axis)


def _unsqueeze(attrs: _Attributes, x: Any, axes: Any = None) -> Any:
    axes = np.ravel(attrs.get("axes", axes))
    return reduce(tf.expand_dims, sorted(np.mod(axes, len(x.shape) + len(axes)).tolist()), x)


def _split(attrs: _Attributes, x: Any, sizes: Any = None) -> Any:
    return tf.split(x, attrs["num_outputs"] if sizes is None else sizes, attrs.get("axis", 0))


def _flatten(attrs: _Attributes, x: Any) -> Any:
    rest = x.shape[attrs.get("axis", 1) :]
    return tf.reshape(x, [-1, math.prod(rest)] if None not in list(rest) else [tf.shape(x)[0], -1])


def _constant_of_shape(attrs: _Attributes, shape: Any) -> Any:
    return tf.fill(shape, attrs["value"].numpy()[0] if attrs else 0.0)


def _reducing(function: _Operator) -> _Operator:
    return lambda attrs, x, axes=None: function(
        x, attrs.get("axes", axes), bool(attrs.get("keepdims", 1))
    )


def _without_attributes(function: _Operator) -> _Operator:
    return lambda _, *inputs: function(*inputs)


# These take and give images with channels last.
ON_IMAGES: dict[str, _Operator] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "GlobalAveragePool": lambda _, x: tf.reduce_mean(x, [1, 2], True),
    "MaxPool": _max_pool,
}
# These work in either layout.
ELEMENTWISE: dict[str, _Operator] = {
    **{
        name: _without_attributes(function)
        for name, function in {
            "Abs": tf.abs,
            "And": tf.logical_and,
            "Equal": tf.equal,
            "Erf": tf.math.erf,
            "Exp": tf.exp,
            "Greater": tf.greater,
            "GreaterOrEqual": tf.greater_equal,
            "HardSwish": lambda x: x * tf.nn.relu6(x + 3) / 6,
            "Identity": lambda x: x,
            "IsNaN": tf.math.is_nan,
            "Less": tf.less,
            "LessOrEqual": tf.less_equal,
            "Log": tf.math.log,
            "Max": lambda *inputs: reduce(tf.maximum, inputs),
            "Min": lambda *inputs: reduce(tf.minimum, inputs),
            "Mul": tf.multiply,
            "Neg": tf.negative,
            "Not": tf.logical_not,
            "Or": tf.logical_or,
            "Pow": lambda x, power: tf.pow(x, tf.cast(power, x.dtype)),
            "Relu": tf.nn.relu,
            "Sigmoid": tf.sigmoid,
            "Sqrt": tf.sqrt,
            "Sub": tf.subtract,
            "Tanh": tf.tanh,
            "Where": tf.where,
        }.items()
    },
    "Add": _add,
    "Cast": lambda attrs, x: tf.cast(x, ir.DataType(attrs["to"]).numpy()),
    "Clip": _clip,
    "Div": _divide,
    "Gelu": lambda attrs, x: tf.nn.gelu(x, attrs.get("approximate") == "tanh"),
    "HardSigmoid": lambda attrs, x: tf.clip_by_value(
        x * attrs.get("alpha", 0.2) + attrs.get("beta", 0.5), 0, 1
    ),
    "LeakyRelu": lambda attrs, x: tf.nn.leaky_relu(x, attrs.get("alpha", 0.01)),
}
# These take and give ONNX's layout.
PLAIN: dict[str, _Operator] = {
    "Attention": _attention,
    "ConstantOfShape": _constant_of_shape,
    "CumSum": lambda _, x, axis: tf.cumsum(x, int(axis)),
    "Expand": lambda _, x, shape: tf.broadcast_to(
        x, tf.broadcast_dynamic_shape(tf.shape(x, tf.int64), shape)
    ),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda attrs, x, indices: tf.experimental.numpy.take_along_axis(
        x, indices, attrs.get("axis", 0)
    ),
    "GatherND": lambda attrs, x, indices: tf.gather_nd(x, indices, attrs.get("batch_dims", 0)),
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "MatMul": _matmul,
    "Range": _without_attributes(tf.range),
    "ReduceMax": _reducing(tf.reduce_max),
    "ReduceSum": _reducing(tf.reduce_sum),
    "Reshape": _reshape,
    "Shape": lambda attrs, x: tf.shape(x, tf.int64)[attrs.get("start", 0) : attrs.get("end")],
    "Slice": _slice,
    "Softmax": lambda attrs, x: tf.nn.softmax(x, attrs.get("axis", -1)),
    "Split": _split,
    "Squeeze": lambda attrs, x, axes=None: tf.squeeze(
        x, attrs.get("axes", axes if axes is None else list(axes))
    ),
    "Transpose": lambda attrs, x: tf.transpose(x, attrs.get("perm")),
    "Unsqueeze": _unsqueeze,
}
