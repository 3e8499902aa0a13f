"""A processor for FastestDet, whose grid of cells fits none of the usual layouts.

toolkit run fastestdet.onnx photo.jpg --processor fastestdet.py:FastestDet --labels coco
"""

import numpy as np
from PIL import Image


class FastestDet:
    task = "object-detection"
    threshold, iou = 0.65, 0.45
    preprocess = "size=352,scale=1/255,channel_order=bgr,filter=bilinear-no-antialias"

    def postprocess(self, outputs: dict[str, np.ndarray], image: Image.Image) -> tuple:
        ((grid,),) = outputs.values()
        cells, side = grid.reshape(len(grid), -1), grid.shape[-1]
        rows, columns = np.divmod(np.arange(side * side), side)
        centres = (np.stack([columns, rows]) + np.tanh(cells[1:3])) / side
        sizes = 1 / (1 + np.exp(-cells[3:5]))
        boxes = np.vstack([centres - sizes / 2, centres + sizes / 2]).T * (image.size * 2)
        scores = cells[0] ** 0.6 * cells[5:].max(axis=0) ** 0.4
        return boxes, scores, cells[5:].argmax(axis=0)
