"""A processor for FastestDet, whose grid of cells fits none of the usual layouts.

toolkit run fastestdet.onnx photo.jpg --processor fastestdet.py:FastestDet --labels coco
"""

import numpy as np
from PIL import Image

SIDE = 352


class FastestDet:
    task = "object-detection"
    threshold, iou = 0.65, 0.45

    def preprocess(self, image: Image.Image) -> np.ndarray:
        pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
        blue_first = pixels.transpose(2, 0, 1)[::-1]
        return np.ascontiguousarray(blue_first, np.float32) / 255

    def postprocess(self, outputs: dict[str, np.ndarray], image: Image.Image) -> tuple:
        ((grid,),) = outputs.values()
        cells, side = grid.reshape(len(grid), -1), grid.shape[-1]
        rows, columns = np.divmod(np.arange(side * side), side)
        centres = (np.stack([columns, rows]) + np.tanh(cells[1:3])) / side
        sizes = 1 / (1 + np.exp(-cells[3:5]))
        boxes = np.vstack([centres - sizes / 2, centres + sizes / 2]).T * (image.size * 2)
        scores = cells[0] ** 0.6 * cells[5:].max(axis=0) ** 0.4
        return boxes, scores, cells[5:].argmax(axis=0)
