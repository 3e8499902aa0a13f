"""Intersection over union (IoU) of masks, summed over all the photos before it is divided."""

from collections.abc import Sequence

import numpy as np

from toolkit.tasks.vision.boxes import Array
from toolkit.tasks.vision.mask_layouts import MAX_CLASSES

# In a true mask: a class that the model lacks, and a pixel that does not count.
OTHER, IGNORED = MAX_CLASSES, MAX_CLASSES + 1


def class_counts(masks: Sequence[Array], truth: Array) -> Array:
    """Return a row of each class's intersection, and one of its union, in pixels.

    The masks have different classes, apart from the first class, which counts in the first mask.
    """
    is_counted = truth != IGNORED
    truth = truth[is_counted]

    def histogram(values: Array) -> Array:
        return np.bincount(values, minlength=MAX_CLASSES)[:MAX_CLASSES]

    shared, predicted = np.zeros((2, MAX_CLASSES), np.int64)
    for at, mask in enumerate(masks):
        own, first = mask[is_counted], min(at, 1)
        shared[first:] += histogram(own[own == truth])[first:]
        predicted[first:] += histogram(own)[first:]
    return np.stack([shared, predicted + histogram(truth) - shared])


def mean_iou(counts: Array) -> float:
    """Average over the classes that either side has. `counts` has `class_counts` for each photo."""
    shared, unions = counts.sum(axis=0)
    return float(np.mean(shared[unions > 0] / unions[unions > 0])) if unions.any() else 1.0
