"""Classify a folder of photos with a frozen TensorFlow graph, as AMD's sample of this name did.

python tf_sample.py --model_file resnet50.pb --input_height 224 --input_width 224 \\
    --input_layer input --output_layer resnet_v1_50/predictions/Reshape_1 \\
    --data_resize_method cropwithmeansub --batch_size 8 --data_location photos
"""

import argparse
import sys
import time
from pathlib import Path

import toolkit

PHOTOS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model_file", required=True)
    parser.add_argument("--input_height", type=int, default=224)
    parser.add_argument("--input_width", type=int, default=224)
    parser.add_argument("--input_layer", default="input")
    parser.add_argument("--output_layer")
    parser.add_argument(
        "--data_resize_method", default="crop", choices=["crop", "cropwithmeansub", "bilinear"]
    )
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument("--data_location", type=Path, required=True)
    parser.add_argument(
        "--labels", help="a file of class names; by default ImageNet's, if they fit"
    )
    parser.add_argument("--backend", default="tensorflow", help="or zentf, onnxruntime, openvino")
    args = parser.parse_args()
    if min(args.batch_size, args.input_height, args.input_width) < 1:
        parser.error("the batch size, the height and the width must be 1 or more")
    args.photos = sorted(p for p in args.data_location.glob("*") if p.suffix.lower() in PHOTOS)
    if not args.photos:
        parser.error(f"{args.data_location} is not a folder with photos in it")
    return args


def main(args: argparse.Namespace) -> None:
    described = {
        "input_name": args.input_layer,
        "output_name": args.output_layer,
        "shapes": {args.input_layer: (1, args.input_height, args.input_width, 3)},
        "preprocess": args.data_resize_method,
    }
    native = toolkit.get(args.model_file, format="tensorflow", **described)
    is_imagenet = native.bundle.info.main_output.shape[-1] in (1000, 1001)
    labels = args.labels or ("imagenet" if is_imagenet else None)
    batch = min(args.batch_size, len(args.photos))
    with toolkit.pipeline(
        model=native, labels=labels, backend=args.backend, batch_size=batch
    ) as classify:
        classify(args.photos[:batch])
        began = time.perf_counter()
        results = classify(args.photos, top_k=5)
        seconds = time.perf_counter() - began
    for photo, best in zip(args.photos, results, strict=True):
        names = [own["label"].partition(",")[0] for own in best]
        print(f"{photo.name}\n  top-1: {names[0]} ({best[0]['score']:.1%})")
        print(f"  top-5: {', '.join(names)}")
    print(f"Batch size {batch}: {len(results) / seconds:.1f} images a second, with their reading")


if __name__ == "__main__":
    try:
        main(arguments())
    except toolkit.ToolkitError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
