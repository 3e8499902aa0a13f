"""XGBoost, LightGBM and CatBoost themselves.

Each build is scikit-learn's with the library added, since a model may be a step of a Pipeline. Each
backend has a format of its own, which says that a model needs that build.
"""

from dataclasses import replace
from itertools import product

from toolkit.backends import Backend, sklearn
from toolkit.bundle import LIBRARY_NAMES

# Each library's pinned package, and the packages of a user's own that can stand in for it.
_PACKAGES = {
    "xgboost": ("xgboost-cpu==3.2.0", ("xgboost-cpu>=2.1.4", "xgboost>=2.1.4")),
    "lightgbm": ("lightgbm==4.7.0", ("lightgbm>=4.6",)),
    "catboost": ("catboost==1.2.10", ("catboost>=1.2.8",)),
}


def _backend(name: str, *libraries: str) -> Backend:
    base = sklearn.BACKEND.build
    pins, choices = zip(*(_PACKAGES[library] for library in libraries), strict=True)
    build = replace(
        base,
        name=name,
        packages=(*pins, *base.packages),
        purpose=lambda _: f"Reads, runs and converts models of {LIBRARY_NAMES[name]}.",
        accepts=tuple((*own, *base.accepts[0]) for own in product(*choices)),
        linux_only="xgboost" in libraries,
        is_on_demand=True,
        needs_libgomp="lightgbm" in libraries,
    )
    return replace(sklearn.BACKEND, name=name, build=build, format=name, is_usual_for_tables=False)


XGBOOST, LIGHTGBM, CATBOOST = (_backend(name, name) for name in _PACKAGES)
# For an ensemble that combines models of several of these libraries.
ALL_THREE = _backend("boosters", *_PACKAGES)
