"""How images, texts and tables become a model's inputs, and how token states are pooled."""

from typing import Literal, get_args

from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt

from toolkit.bundle.record import Record

_Rgb = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
_PoolingMode = Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]
POOLING_MODES: tuple[str, ...] = get_args(_PoolingMode)
BoxFormat = Literal["yolov5", "yolov8", "end-to-end", "ssd", "detr", "rt-detr"]
BOX_FORMATS: tuple[BoxFormat, ...] = get_args(BoxFormat)
STEPS_FILE = "pooling.npz"


class ImageSettings(Record):
    """Resize, crop the centre, order the channels, then (pixel * scale - mean) / std."""

    resize: PositiveInt | tuple[PositiveInt, PositiveInt]  # the short side, or height and width
    crop: tuple[PositiveInt, PositiveInt] | None = None
    # "tensorflow" is bilinear without the smoothing that Pillow adds when it shrinks.
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming", "tensorflow"]
    # The share of each side that is kept before resizing.
    central_fraction: float = Field(default=1, gt=0, le=1)
    # If this is set, the image keeps its proportions, and this RGB colour fills the rest.
    letterbox: tuple[int, int, int] | None = None
    # If this is set, `resize` is the short side, unless the long one would then be over this.
    longest: PositiveInt | None = None
    # With `longest`, the sides are rounded down to multiples of this. A letterbox that has it is
    # filled only up to the next multiples.
    stride: PositiveInt | None = None
    # Whether a crop's corner is rounded to even, as torchvision does it, and not down.
    rounds_crop: bool = False
    # Whether a JPEG file is decoded at the smallest of its scales that is still large enough.
    reduces_jpeg: bool = False
    # `mean` and `std` are in this order too.
    channel_order: Literal["rgb", "bgr"] = "rgb"
    scale: FiniteFloat
    mean: _Rgb
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    @property
    def has_one_size(self) -> bool:
        return not (self.longest or self.stride)

    @property
    def size(self) -> tuple[int, int]:
        side = self.crop or self.resize
        return (side, side) if isinstance(side, int) else side


class TextSettings(Record):
    """How to call `tokenizer.json`."""

    max_length: PositiveInt
    pad_id: int = 0


class TableSettings(Record):
    """How a table's rows become the inputs `X`, for numbers, and `texts`."""

    width: PositiveInt
    # Without names, columns are matched by their order.
    names: tuple[str, ...] | None = None
    text_columns: tuple[int, ...] = ()
    # The estimator gets an empty text as NaN, except in these columns, where it stays empty.
    empty_text_columns: tuple[int, ...] = ()
    # In these it gets an empty text as None.
    none_columns: tuple[int, ...] = ()
    # Whether a step splits texts into tokens.
    has_vectorizer: bool = False
    # No step reads these, so they are in neither input.
    unread_columns: tuple[int, ...] = ()
    # The estimator allows no missing value in these.
    needed_columns: tuple[int, ...] = ()
    # All that a column may hold, where the estimator takes nothing else.
    categories: dict[int, tuple[str | float, ...]] = Field(default={})
    # What the output `label` can be, in the order of `probabilities`.
    classes: tuple[int, ...] | tuple[str, ...] = ()
    # Whether the estimator holds the user's own classes or functions.
    has_own_code: bool = False
    # Whether it is an XGBoost, LightGBM or CatBoost model, or has one among its steps or members.
    boosted_trees: Literal["alone", "inside"] | None = None

    @property
    def number_columns(self) -> list[int]:
        return sorted(set(range(self.width)) - {*self.text_columns, *self.unread_columns})


class PoolingStep(Record):
    """A step after the pooling. A Dense step's weights are in STEPS_FILE, under its index."""

    kind: Literal["dense", "normalize"]
    activation: str = "Identity"
    has_residual: bool = False


class Pooling(Record):
    """How a text becomes an embedding, as sentence-transformers describes it."""

    modes: tuple[_PoolingMode, ...] = Field(default=("mean",), min_length=1)
    # Whether the user chose the mode, which then overrules a graph's own embedding.
    is_mode_chosen: bool = False
    steps: tuple[PoolingStep, ...] = ()
    # After those steps, a vector is normalized, cut to its dimensions, and normalized again.
    normalize: bool = False
    dimensions: PositiveInt | None = None
    renormalize: bool = False
    max_length: PositiveInt | None = None
    lower_case: bool = False
    # The text that is put before each input, and others that can be asked for by name.
    prompt: str = ""
    prompts: dict[str, str] = Field(default={})
    query_prompt: str | None = None
    document_prompt: str | None = None
    # Whether the prompt's tokens are pooled too.
    include_prompt: bool = True
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine"
    # A further step of the model's own, which toolkit does not support.
    unsupported: str | None = None

    @property
    def named_prompts(self) -> dict[str, str]:
        """The prompts by name. Queries and documents that have none get the default one."""
        query, document = (
            self.prompt if own is None else own for own in (self.query_prompt, self.document_prompt)
        )
        return {"passage": document, **self.prompts, "query": query, "document": document}
