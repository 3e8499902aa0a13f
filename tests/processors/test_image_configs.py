"""A preprocessor_config.json gives the pixels that the processor it names would."""

import json

import numpy as np
import pytest
from PIL import Image

from toolkit.errors import InputError
from toolkit.processors.image_configs import MODEL_TYPES, PROCESSORS, settings_from_config
from toolkit.processors.image_transforms import transform
from toolkit.processors.preprocess import preprocess_identity

# As google/vit-base-patch16-224 has it.
VIT = {"do_normalize": True, "do_resize": True, "size": 224}
VIT |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CROP = {"do_center_crop": True, "crop_size": 28}
CHANGES = [
    {},
    {"size": 32, **CROP},
    {"size": 33, "do_center_crop": False, "resample": 0},
    {"size": {"shortest_edge": 28}, **CROP, "crop_pct": 0.8},
    {"size": {"height": 30, "width": 41}, **CROP, "resample": 1},
    {"size": [21, 21], **CROP, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]},
    {"size": 28, **CROP, "do_normalize": False, "do_flip_channel_order": False},
    {"size": 28, **CROP, "do_normalize": True, "do_flip_channel_order": True, "image_std": 0.3},
    {"size": 28, **CROP, "do_rescale": False, "rescale_offset": True, "include_top": False},
    {"size": 28, **CROP, "rescale_factor": 1 / 127.5, "rescale_offset": True},
    {"size": 28, **CROP, "do_normalize": None, "do_pad": True},
    {"size": 28, **CROP, "use_square_size": True, "default_to_square": False},
]
REFERENCE = """
import json, sys, numpy as np, transformers
from pathlib import Path
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES as names
folder, pixels = Path(sys.argv[1]), {}
for file in folder.glob("*/preprocessor_config.json"):
    processor = transformers.AutoImageProcessor.from_pretrained(file.parent, backend="pil")
    for image in folder.glob("*.png"):
        pixels[f"{file.parent.name} {image.name}"] = processor(Image.open(image))["pixel_values"][0]
np.savez(folder / "pixels.npz", **pixels)
print(json.dumps({key: names[key].get("pil") for key in sys.argv[2:]}))
"""


def test_every_processor_gives_the_pixels_that_transformers_gives(in_transformers, tmp_path):
    random, read = np.random.default_rng(0), {}
    for name, shape in {"wide.png": (47, 70, 3), "tall.png": (90, 53, 3)}.items():
        Image.fromarray(random.integers(0, 256, shape, np.uint8)).save(tmp_path / name)
    for name in PROCESSORS:
        for index, change in enumerate(CHANGES):
            config = {"image_processor_type": f"{name}ImageProcessor", **change}
            try:
                read[f"{name}-{index}"] = settings_from_config(config, "here")
            except InputError:
                continue
            (tmp_path / f"{name}-{index}").mkdir()
            (tmp_path / f"{name}-{index}/preprocessor_config.json").write_text(json.dumps(config))
    assert {f"{name}-0" for name in PROCESSORS} <= read.keys()
    assert len(read) > 0.8 * len(PROCESSORS) * len(CHANGES)
    by_type = json.loads(in_transformers(REFERENCE, tmp_path, *MODEL_TYPES))
    assert by_type == {key: f"{name}ImageProcessorPil" for key, name in MODEL_TYPES.items()}
    wrong = []
    with np.load(tmp_path / "pixels.npz") as reference:
        assert len(reference) == 2 * len(read)
        for key, theirs in reference.items():
            case, image = key.split()
            with Image.open(tmp_path / image) as opened:
                ours = transform(read[case], opened).transpose(2, 0, 1)
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, atol=1e-4):
                wrong.append(key)
    assert not wrong


def read(folder, config, **model_config):
    (folder / "preprocessor_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    if model_config:
        (folder / "config.json").write_text(json.dumps(model_config))
    return preprocess_identity(folder)


@pytest.mark.parametrize(
    ("config", "want"),
    [
        ({"feature_extractor_type": "MobileViTFeatureExtractor"}, {"channel_order": "bgr"}),
        ({"image_processor_type": "LevitImageProcessorFast", "size": 224}, {"resize": 256}),
        ({"image_processor_type": "EfficientNetImageProcessor"}, {"std": (0.25,) * 3}),
        ({"image_processor": {"image_processor_type": "BitImageProcessor"}}, {"resize": 224}),
    ],
)
def test_the_named_processor_decides(tmp_path, config, want):
    assert read(tmp_path, config).items() >= want.items()


def test_a_file_that_names_no_processor_goes_by_the_model_or_says_what_it_assumes(tmp_path, caplog):
    assert read(tmp_path, VIT).items() >= {"resize": (224, 224), "resample": "bilinear"}.items()
    assert "read as that of ViT" in caplog.text
    caplog.clear()
    assert read(tmp_path, VIT, model_type="levit")["resize"] == 256
    assert not caplog.text
    with pytest.raises(InputError, match="processor of donut-swin models"):
        read(tmp_path, VIT, model_type="donut-swin")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "DonutImageProcessor"),
        ({"do_resize": False}, "do_resize"),
        ({"do_pad": True, "pad_size": 256}, "pad_size"),
        ({"size": {"shortest_edge": 224}}, "does not crop"),
        ({"size": {"shortest_edge": 800, "longest_edge": 1333}}, "longest_edge"),
        ({"size": 100_000}, "8,192"),
        ({"image_std": [0.5, 0, 0.5]}, "std"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, {"image_processor_type": "ViTImageProcessor", **VIT, **change})
