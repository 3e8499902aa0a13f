"""Finding which installed packages provide a set of modules."""

from collections.abc import Iterable
from importlib import metadata

from packaging.utils import canonicalize_name
from packaging.version import Version


def packages_of(modules: Iterable[str]) -> dict[str, str]:
    """Return the version of each package that provides one of these top-level modules.

    One that was installed from a path or an address is left out, because a package of the same
    name on an index may be someone else's.
    """
    providers = metadata.packages_distributions()
    found = (metadata.distribution(name) for own in modules for name in providers.get(own, ()))
    return {
        canonicalize_name(own.name): Version(own.version).public
        for own in found
        if own.read_text("direct_url.json") is None or _is_from_conda(own)
    }


def _is_from_conda(package: metadata.Distribution) -> bool:
    # conda's packages record the folder in which they were built.
    return (package.read_text("INSTALLER") or "").strip() == "conda"
