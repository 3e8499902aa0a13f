"""Write the activation ranges that a convolutional zoo entry ships.

    python scripts/make_ranges.py resnet50 IMAGES --data "1,000 ImageNet photos, one for each class"

IMAGES are real images like those that the model was trained on, and none that it is scored on.
"""

import json
from pathlib import Path

import click

import toolkit
from toolkit.cli.reporter import showing_progress
from toolkit.compression.calibration.samples import read_calibration
from toolkit.compression.quantization.plain import calibrate
from toolkit.data import Columns
from toolkit.files import write_atomically
from toolkit.graph.optimizations.folding import load_simplified
from toolkit.models.sources.manifests import FOLDER, entries


@click.command(help=__doc__)
@click.argument("name", type=click.Choice([e.name for e in entries().values() if e.ranges]))
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.option("--data", required=True, help="What the images are, as users will read it.")
def main(name: str, images: Path, data: str) -> None:
    entry = entries()[name]
    with showing_progress():
        bundle = toolkit.get(name, variant="float").bundle
        calibration = read_calibration(images, bundle, Columns())
        ranges = calibrate(bundle, load_simplified(bundle.model_path), calibration).ranges
    head = json.dumps({"format_version": 1, "revision": entry.revision, "data": data}, indent=2)
    lines = ",\n".join(f"    {json.dumps(key)}: {json.dumps(pair)}" for key, pair in ranges.items())
    path = FOLDER / str(entry.ranges)
    write_atomically(path, f'{head[:-2]},\n  "ranges": {{\n{lines}\n  }}\n}}\n')
    click.echo(f"Wrote {len(ranges)} ranges to {path}")


if __name__ == "__main__":
    main()
