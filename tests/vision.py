"""Generated detectors and segmenters whose answers are known, and annotated photos for them."""

import contextlib
import io
import json

import numpy as np
import onnx
from PIL import Image

from tests import tiny
from tests.tiny import node

NAMES = ["red", "green", "blue"]
# In the pixels of a 64x64 input: xmin, ymin, xmax, ymax, score and class. The second repeats the
# first, the third overlaps it in another class, and the last is weak.
KNOWN = np.array(
    [
        [8, 20, 32, 40, 0.9, 0],
        [9, 20, 33, 40, 0.8, 0],
        [8, 20, 32, 41, 0.7, 2],
        [40, 10, 60, 30, 0.6, 1],
        [2, 30, 6, 36, 0.1, 1],
    ]
)
SIDE, CELL = 64, 8
# A user's own processors for `cell_segmenter`, some sound and some faulty.
PROCESSORS = """
import os, pathlib
import numpy as np

if "RAN" in os.environ:
    pathlib.Path(os.environ["RAN"]).touch()

class Cells:
    task, labels, iou = "object-detection", ["red", "green", "blue"], None

    def preprocess(self, image):
        return np.asarray(image.resize((64, 64))).transpose(2, 0, 1) / 255

    def postprocess(self, outputs, image):
        logits, (wide, high) = outputs["out"][0], np.array(image.size) / 8
        return [
            {"label": self.labels[c], "score": 1 / (1 + np.exp(-logits[c, y, x])),
             "box": dict(xmin=x * wide, ymin=y * high, xmax=(x + 1) * wide, ymax=(y + 1) * high)}
            for c, y, x in zip(*np.nonzero(logits > 0))
        ]

class Masks(Cells):
    task = "image-segmentation"
    def postprocess(self, outputs, image):
        return outputs["out"][0].argmax(0)

class Vectors(Cells):
    task = "image-feature-extraction"
    def postprocess(self, outputs, image):
        return outputs["out"][0].max((1, 2))

class Classes(Vectors):
    task = "image-classification"

class Failing(Cells):
    def postprocess(self, outputs, image):
        return 1 / 0

class Odd(Cells):
    def postprocess(self, outputs, image):
        return "boxes"

class Small(Cells):
    def preprocess(self, image):
        return np.zeros((3, 8, 8))

class Silent(Cells):
    task = None
"""


def centred(boxes):
    return np.hstack([(boxes[:, :2] + boxes[:, 2:4]) / 2, boxes[:, 2:4] - boxes[:, :2]])


def outputs_in(layout):
    """KNOWN as a model in that layout gives it, among rows that hold nothing."""
    rows = np.vstack([KNOWN, np.tile([0, 0, 8, 8, 0, 0], (25, 1))])
    chances = np.eye(3)[rows[:, 5].astype(int)] * rows[:, 4:5]
    others = 1 - rows[:, 4:5]
    with np.errstate(divide="ignore"):
        logits = np.log(np.hstack([chances, others])).clip(-30)
    return {
        "yolov8": {"output0": np.hstack([centred(rows), chances]).T},
        "yolov5": {"output0": np.hstack([centred(rows), np.full((30, 1), 0.95), chances / 0.95])},
        "end-to-end": {"output0": np.delete(rows, 1, axis=0)},
        "ssd": {"scores": np.hstack([others, chances]), "boxes": rows[:, :4] / SIDE},
        "detr": {"logits": logits, "pred_boxes": centred(rows) / SIDE},
    }[layout]


def constant_net(path, outputs, metadata=None, sides=(SIDE, SIDE)):
    """A model that gives these outputs for any image."""
    nodes = [
        node("ReduceMean", ["images"], ["mean"], keepdims=0),
        node("Mul", ["mean", "0"], ["z"]),
    ]
    nodes += [node("Add", [f"{name}.value", "z"], [name]) for name in outputs]
    weights = {f"{name}.value": value[None].astype(float) for name, value in outputs.items()}
    shapes = {name: [1, *value.shape] for name, value in outputs.items()}
    model = tiny.build(nodes, {"images": [1, 3, *sides]}, shapes, weights | {"0": 0.0})
    onnx.helper.set_model_props(model, metadata or {})
    return tiny.save(model, path)


def yolo_metadata(**more):
    names = repr(dict(enumerate(NAMES)))
    return {"names": names, "stride": "32", "imgsz": f"[{SIDE}, {SIDE}]", "task": "detect", **more}


def _cells(sides):
    """Nodes that give the logit of each cell's being red, green or blue."""
    nodes = [
        node("Conv", ["images", "wide"], ["many"], strides=[CELL, CELL]),
        node("Relu", ["many"], ["positive"]),
        node("Conv", ["positive", "narrow", "bias"], ["logits"]),
    ]
    colours = np.tile(2 * np.eye(3) - 1, (8, 1))
    weights = {
        "wide": np.tile(colours[:, :, None, None], (1, 1, CELL, CELL)) / CELL**2,
        "narrow": np.tile(np.eye(3), 8)[:, :, None, None] * 2.0,
        "bias": np.full(3, -8.0),
    }
    return nodes, {"images": [1, 3, *sides]}, weights


def cell_detector(path):
    """A YOLOv8 that finds each cell of a pure colour, and decodes distances as a real one does."""
    nodes, inputs, weights = _cells((SIDE, SIDE))
    count = (SIDE // CELL) ** 2
    ys, xs = np.divmod(np.arange(count), SIDE // CELL)
    nodes += [
        node("Reshape", ["logits", "flat"], ["flat_logits"]),
        node("Sigmoid", ["flat_logits"], ["scores"]),
        node("Conv", ["positive", "to_bins", "bin_bias"], ["bins"]),
        node("Reshape", ["bins", "binned"], ["by_side"]),
        node("Transpose", ["by_side"], ["by_bin"], perm=[0, 2, 1, 3]),
        node("Softmax", ["by_bin"], ["chances"], axis=1),
        node("Conv", ["chances", "distances"], ["sizes"]),
        node("Reshape", ["sizes", "two_rows"], ["flat_sizes"]),
        node("Concat", ["centres", "flat_sizes", "scores"], ["output0"], axis=1),
    ]
    weights |= {
        "flat": np.array([1, 3, -1]),
        "to_bins": np.full((32, 24, 1, 1), 0.01),
        "bin_bias": np.tile(-((np.arange(16.0) - CELL) ** 2), 2),
        "binned": np.array([1, 2, 16, -1]),
        "distances": np.arange(16.0).reshape(1, 16, 1, 1),
        "two_rows": np.array([1, 2, -1]),
        "centres": (np.stack([xs, ys])[None] + 0.5) * CELL,
    }
    model = tiny.build(nodes, inputs, {"output0": [1, 7, count]}, weights)
    onnx.helper.set_model_props(model, yolo_metadata())
    return tiny.save(model, path)


def cell_segmenter(path, is_split=False):
    """Logits of red, green and blue cells. Split, it has a mask of two classes for two of them."""
    nodes, inputs, weights = _cells((SIDE, SIDE))
    side = SIDE // CELL
    nodes += [node("Reshape", ["logits", "flat"], ["a"]), node("Reshape", ["a", "map"], ["out"])]
    weights |= {"flat": np.array([1, 3, side * side]), "map": np.array([1, 3, side, side])}
    outputs = {"out": [1, 3, side, side]}
    if is_split:
        outputs = dict.fromkeys(("warm", "cold"), (1, 2, side, side))
        for name, channel in ("warm", 0), ("cold", 2):
            nodes.append(node("Conv", ["out", f"{name}.w"], [name]))
            weights[f"{name}.w"] = np.stack([np.zeros(3), np.eye(3)[channel]])[:, :, None, None]
    return tiny.save(tiny.build(nodes, inputs, outputs, weights), path)


def squares(folder, count=12):
    """Grey photos with squares of pure colours, some wider than high. It returns their boxes."""
    random, found = np.random.default_rng(0), {}
    folder.mkdir(parents=True)
    for index in range(count):
        pixels, boxes = np.full((64 if index % 2 else 128, 128, 3), 90, np.uint8), []
        for cell in random.choice(32, index % 4, replace=False):
            (y, x), colour = np.multiply(divmod(cell, 8), 16).tolist(), int(random.integers(3))
            pixels[y : y + 16, x : x + 16] = 255 * np.eye(3)[colour]
            boxes.append((x, y, x + 16, y + 16, colour))
        Image.fromarray(pixels).save(file := folder / f"p{index:02}.png")
        found[file] = boxes
    return found


def coco_document(photos, ids=(2, 5, 9), names=NAMES):
    images, annotations = [], []
    for number, (file, boxes) in enumerate(photos.items()):
        with Image.open(file) as image:
            size = {"width": image.width, "height": image.height}
        images.append({"id": number, "file_name": file.name, **size})
        for x1, y1, x2, y2, colour in boxes:
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1, "iscrowd": 0}
            place = {"id": len(annotations) + 1, "image_id": number, "category_id": ids[colour]}
            annotations.append(box | place)
    categories = [{"id": number, "name": name} for number, name in zip(ids, names, strict=True)]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco(path, document):
    path.write_text(json.dumps(document))
    return path


def write_yolo(root, photos):
    """For photos in root/images/val. Those without objects have no file, or an empty one."""
    (root / "labels/val").mkdir(parents=True)
    for number, (file, boxes) in enumerate(photos.items()):
        with Image.open(file) as image:
            shares = centred(np.array(boxes, float).reshape(-1, 5)) / (image.size * 2)
        lines = (f"{b[4]} {' '.join(map(str, s))}\n" for b, s in zip(boxes, shares, strict=True))
        if boxes or number:
            (root / "labels/val" / f"{file.stem}.txt").write_text("".join(lines))
    (root / "data.yaml").write_text(
        f"path: /elsewhere\ntrain: gone\nval: images/val\nnames: {NAMES}"
    )
    return root / "data.yaml"


def write_voc(root, photos):
    (root / "Annotations").mkdir()
    for file, boxes in photos.items():
        objects = "".join(
            f"<object><name>{NAMES[colour]}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
            for x1, y1, x2, y2, colour in boxes
        )
        text = f"<annotation><filename>{file.name}</filename>{objects}</annotation>"
        (root / "Annotations" / f"{file.stem}.xml").write_text(text)
    return root


def stripes(root, count=6):
    """Photos of three stripes in root/val, with masks in root/val_masks. It returns the masks."""
    random, masks = np.random.default_rng(1), []
    for name in ("val", "val_masks"):
        (root / name).mkdir(parents=True)
    for index in range(count):
        mask = random.permutation(3)[np.digitize(np.arange(96), [20 + index, 70])]
        masks.append(mask := np.tile(mask, (48, 1)).astype(np.uint8))
        Image.fromarray((255 * np.eye(3)[mask]).astype(np.uint8)).save(root / f"val/{index}.png")
        mask[:4] = 255
        Image.fromarray(mask).save(root / f"val_masks/{index}.png")
    (root / "classes.txt").write_text("\n".join(NAMES))
    return masks


def by_pycocotools(document, results):
    """The mAP and the mAP at an IoU of 0.5, in points."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}, **document}
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[:2]


def coco_results(document, predictions):
    """What `run --json` gave, in the form that pycocotools scores."""
    photos = {own["file_name"]: own["id"] for own in document["images"]}
    ids = {own["name"]: own["id"] for own in document["categories"]}
    return [
        {"image_id": photos[row["input"].rpartition("/")[2]], "category_id": ids[own["label"]]}
        | {"score": own["score"], "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for row in predictions
        for own in row["detections"]
        if own["label"] in ids
        for x1, y1, x2, y2 in [own["box"].values()]
    ]
