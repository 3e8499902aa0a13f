"""Readers of data sets: images, texts, tables, their labels, and ready-made arrays."""

from toolkit.data.arrays import count_arrays, holds_arrays, read_arrays
from toolkit.data.columns import Columns
from toolkit.data.dataset_spec import DatasetSpec
from toolkit.data.examples import Examples, Feed
from toolkit.data.images.decoding import as_image, open_image, to_rgb
from toolkit.data.images.listing import read_images
from toolkit.data.label_files import parse_label_map, read_class_names
from toolkit.data.labels import class_indices
from toolkit.data.texts import feed_texts, read_texts

__all__ = [
    "Columns",
    "DatasetSpec",
    "Examples",
    "Feed",
    "as_image",
    "class_indices",
    "count_arrays",
    "feed_texts",
    "holds_arrays",
    "open_image",
    "parse_label_map",
    "read_arrays",
    "read_class_names",
    "read_images",
    "read_texts",
    "to_rgb",
]
