"""Tiny ONNX models of the kinds that int8 ruins, and typical inputs for them."""

import numpy as np

from tests.published import normal, saved


def arrays(path, **named):
    np.savez(path, **named)
    return path


def snr_db(right, found):
    return 10 * np.log10(right.var() / np.mean((right - found) ** 2))


def boxes_and_scores(folder):
    """Four box channels in pixels are joined with two channels of about 1."""
    text = """g (float[n, 3, 12, 12] x) => (float[n, 6, 100] y) {
        a = Conv(x, trunk)
        features = Relu(a)
        boxes = Conv(features, box_weights, centre)
        others = Conv(features, other_weights)
        joined = Concat<axis = 1>(boxes, others)
        y = Reshape(joined, shape)
    }"""
    return saved(
        folder,
        text,
        trunk=0.2 * normal(16, 3, 3, 3),
        box_weights=30 * normal(4, 16, 1, 1),
        centre=np.full(4, 300, np.float32),
        other_weights=0.1 * normal(2, 16, 1, 1),
        shape=np.array([0, 6, -1]),
    )


def spectrogram(folder):
    """A filter bank, whose logarithm two ordinary layers read."""
    text = """g (float[n, 1, 1024] x) => (float[n, 8, 29] y) {
        [bank] bands = Conv<strides = [32]>(x, filters)
        squares = Mul(bands, bands)
        power = AveragePool<kernel_shape = [3]>(squares)
        floored = Add(power, floor)
        level = Log(floored)
        [hidden] a = Conv(level, first)
        b = Relu(a)
        [head] y = Conv(b, second)
    }"""
    waves = np.cos(np.outer(np.arange(1, 17), np.arange(64)) * np.pi / 32) * np.hanning(64)
    return saved(
        folder,
        text,
        filters=waves[:, None].astype(np.float32),
        floor=np.float32(1e-10),
        first=0.1 * normal(128, 16, 1),
        second=0.1 * normal(8, 128, 1),
    )


def sounds(count, seed):
    """Noise, at levels that span 60 dB."""
    levels = 10 ** np.random.default_rng(seed).uniform(-3, 0, (count, 1, 1))
    return (levels * normal(count, 1, 1024, seed=seed)).astype(np.float32)


COLUMN_SIZES = np.logspace(-3, 5, 24).astype(np.float32)


def perceptron(folder, hidden=True):
    """A network on unscaled columns. Without `hidden`, its only large layer is the first."""
    middle = "[middle] c = MatMul(b, second)" if hidden else "c = Identity(b)"
    text = f"""g (float[n, 24] x) => (float[n, 2] logits) {{
        [columns] a = MatMul(x, first)
        b = Relu(a)
        {middle}
        logits = MatMul(c, head)
    }}"""
    weights = {"second": 0.1 * normal(96, 96)} if hidden else {}
    first = 0.2 * normal(24, 96) / COLUMN_SIZES[:, None]
    return saved(folder, text, first=first, head=normal(96, 2), **weights)


def columns(count, seed):
    return normal(count, 24, seed=seed) * COLUMN_SIZES


def rare_objects(folder, top_k=False):
    """One channel of the trunk answers to a bright patch, and the score is read from it."""
    trunk, score = 0.02 * normal(16, 3, 3, 3), np.zeros((1, 16, 1, 1), np.float32)
    trunk[0], score[0, 0] = 1 / 27, 9
    ending = "y, places = TopK(flat, count)" if top_k else "y = Identity(flat)"
    outputs = "float[n, 5] y, int64[n, 5] places" if top_k else "float[n, 3844] y"
    text = f"""g (float[n, 3, 64, 64] x) => ({outputs}) {{
        a = Conv(x, trunk)
        features = Relu(a)
        logits = Conv(features, score, bias)
        scores = Sigmoid(logits)
        flat = Flatten(scores)
        {ending}
    }}"""
    extra = {"count": np.array([5])} if top_k else {}
    return saved(folder, text, trunk=trunk, score=score, bias=np.float32([-12]), **extra)


def scenes(count, seed):
    images = 0.5 * normal(count, 3, 64, 64, seed=seed)
    for image, (y, x) in zip(
        images, np.random.default_rng(seed).integers(0, 61, (count, 2)), strict=True
    ):
        image[:, y : y + 3, x : x + 3] = 1.6
    return images
