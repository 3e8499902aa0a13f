"""Variant names stand for Recipes, and a Bundle records the Steps that made it."""

import pytest

import toolkit
from tests.inline_jobs import inline_jobs  # noqa: F401
from toolkit.bundle import open_bundle
from toolkit.errors import InputError
from toolkit.hardware import detect
from toolkit.models.prepare import prepare
from toolkit.models.recipes import Recipe, recipes_from
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelSpec
from toolkit.models.steps.bf16 import Bf16
from toolkit.models.steps.prune import Prune
from toolkit.models.steps.quantize import Quantize


@pytest.mark.parametrize(
    ("variant", "options", "steps"),
    [
        (None, {}, None),
        ("float", {}, ()),
        ("bf16", {}, (Bf16(),)),
        ("int8", {}, (Quantize("plain"),)),
        ("int8", {"calibration": "."}, (Quantize("fitted"),)),
        ("pruned", {"prune": 0.4}, (Prune(0.4),)),
        ("pruned-int8", {"recipe": "static"}, (Prune(0.25), Quantize("static"))),
        ("pruned-int8", {"prune_by": "positions"}, (Quantize(), Prune(0.25, "positions"))),
    ],
)
def test_a_name_and_its_options_give_the_steps(variant, options, steps):
    arguments = {**options, "task": "left for the model"}
    recipe = recipes_from(arguments, [variant], detect("zen3"))[variant]
    assert (recipe.steps, recipe.variant) == (steps, variant)
    assert arguments == {"task": "left for the model"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prune_by": "positions"}, "--prune-by is for pruned variants.*pruned-int8"),
        ({"recipe": "static"}, "--recipe is for int8 variants.*--variant int8"),
    ],
)
def test_an_option_for_a_step_that_is_not_asked_for_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        recipes_from(options, ["bf16"], detect("zen4"))


def test_joined_steps_are_saved_one_by_one(twins, tmp_path):
    got = toolkit.get(
        twins.model,
        variant="pruned-int8",
        prune=0.3,
        calibration=twins.model.with_name("unlabelled.txt"),
        output=tmp_path / "made",
        **twins.description,
    )
    saved = [
        {"step": "prune", "ratio": 0.3, "by": "weights"},
        {"step": "quantize", "method": "fitted", "max_drop": None},
    ]
    assert list(open_bundle(tmp_path / "made").info.recipe) == got.to_json()["recipe"] == saved


def test_a_variant_of_a_variant_adds_to_its_recipe(colour_bundle, colours):
    pruned = toolkit.get(colour_bundle.path, variant="pruned", prune=0.4, prune_by="positions")
    both = toolkit.get(pruned.path, variant="pruned-int8", calibration=colours.data)
    assert [step["step"] for step in both.bundle.info.recipe] == ["prune", "quantize"]
    assert both.bundle.info.recipe[0]["ratio"] == 0.4
    with pytest.raises(InputError, match="is pruned, and int8 cannot be made from that"):
        toolkit.get(pruned.path, variant="int8")


def test_steps_and_their_name_give_the_same_stored_bundle(text_bundle):
    model = resolve(ModelSpec(model=text_bundle.path))
    by_steps = prepare(model, Recipe((Quantize(),), detect("zen4")))
    assert by_steps.path == toolkit.get(text_bundle.path, variant="int8", target="zen4").path
    assert by_steps.path != toolkit.get(text_bundle.path, variant="int8", target="zen3").path
