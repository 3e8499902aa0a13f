"""Registries of backends and tasks, which other packages extend through entry points.

The command line imports this module as it starts, so it must stay quick to import.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from toolkit import progress
from toolkit.errors import InputError, SystemFault, Unsupported, first_words, suggest

T = TypeVar("T")

_WORKER_VARIABLE = "TOOLKIT_WORKER_PLUGINS"


class Plugin(NamedTuple):
    """One entry point of an installed package."""

    name: str
    # "module:attribute"
    target: str
    package: str
    version: str

    @property
    def top_level_module(self) -> str:
        return self.target.partition(":")[0].partition(".")[0].strip()


# The entry point groups that have been scanned. A scan reads every installed package's metadata.
_scanned: dict[str, list[Plugin]] = {}


class Registry(Mapping[str, T]):
    """Named entries that are imported on first use: the built-in ones, then the plug-ins.

    `built_in` maps each name to "module:attribute". Every entry has a `name` attribute, and
    `is_valid` says whether what a plug-in exports is of the right type. Looking up a built-in
    name never scans for plug-ins. Looking up an unknown name raises an InputError that suggests
    a known one.
    """

    def __init__(
        self, noun: str, group: str, built_in: Mapping[str, str], is_valid: Callable[[Any], bool]
    ) -> None:
        self.built_in = built_in
        self._noun, self._group, self._is_valid = noun, group, is_valid
        self._warnings: set[str] = set()

    def __getitem__(self, name: str) -> T:
        plugin = self.plugin(name)
        entry: T = self._load(plugin) if plugin else _resolve(self.built_in[name])
        return entry

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self.names()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        """Yield the names of all usable entries. A faulty plug-in is left out with a warning."""
        yield from self.built_in
        for plugin in _plugins_in(self._group):
            try:
                self._check_name_is_free(plugin)
                self._load(plugin)
            except SystemFault as error:
                if error.message not in self._warnings:
                    self._warnings.add(error.message)
                    progress.warn(str(error))
            else:
                yield plugin.name

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def names(self) -> list[str]:
        """List every name, without importing any entry."""
        return list(dict.fromkeys([*self.built_in, *(p.name for p in _plugins_in(self._group))]))

    def plugin(self, name: str) -> Plugin | None:
        """Return the plug-in that provides `name`, or None if the name is built in."""
        if name in self.built_in:
            return None
        for plugin in _plugins_in(self._group):
            if plugin.name == name:
                self._check_name_is_free(plugin)
                return plugin
        hint = suggest(name, self.names())
        if "TOOLKIT_IN_IMAGE" in os.environ:
            hint += " Plug-ins do not work in a container, because an image does not hold them."
        raise InputError(f"There is no {self._noun} named {name!r}.", hint)

    def check_works_in_image(self, name: str) -> None:
        """Refuse a plug-in before an image is built for it."""
        if plugin := self.plugin(name):
            raise Unsupported(
                f"The {self._noun} {name} is a plug-in from the package {plugin.package}. "
                "Plug-ins do not work in a container, because an image does not hold them.",
                f"Run it outside a container, or use a built-in {self._noun}.",
            )

    def _check_name_is_free(self, plugin: Plugin) -> None:
        owners = [p.package for p in _plugins_in(self._group) if p.name == plugin.name]
        owners.remove(plugin.package)
        if plugin.name in self.built_in:
            raise self._fault(plugin, f"a built-in {self._noun} has that name")
        if owners:
            raise self._fault(plugin, f"the package {owners[0]} uses the same name")

    def _load(self, plugin: Plugin) -> Any:
        try:
            entry = _resolve(plugin.target)
        except Exception as error:
            cause = f"loading it raised {type(error).__name__}: {first_words(error).rstrip('.')}"
            if isinstance(error, ImportError) and _WORKER_VARIABLE in os.environ:
                cause += " (a worker has only the packages of its build)"
            raise self._fault(plugin, cause) from error
        if not self._is_valid(entry):
            raise self._fault(plugin, f"{plugin.target} is not a {self._noun}")
        if entry.name != plugin.name:
            raise self._fault(plugin, f"{plugin.target} gives its name as {entry.name!r}")
        return entry

    def _fault(self, plugin: Plugin, cause: str) -> SystemFault:
        return SystemFault(
            f"The {self._noun} {plugin.name} from the package {plugin.package} cannot be used: "
            f"{cause}.",
            f"Upgrade or uninstall {plugin.package}, or report this to its authors.",
        )


def _resolve(target: str) -> Any:
    module, _, attribute = target.partition(":")
    found = import_module(module.strip())
    return attrgetter(attribute.strip())(found) if attribute else found


def _plugins_in(group: str) -> list[Plugin]:
    if group not in _scanned:
        from importlib.metadata import entry_points

        _scanned[group] = sorted(
            Plugin(point.name, point.value, point.dist.name, point.dist.version)
            for point in entry_points(group=group)
            if point.dist
        )
    return _scanned[group]


def worker_variables() -> dict[str, str]:
    """Return the variable that tells a worker where to find the plug-ins this process has seen.

    A worker may run in another environment, where they are not installed. Only scanned groups
    are passed on, so look a plug-in up before starting a worker that needs it.
    """
    modules = {plugin.top_level_module for group in _scanned.values() for plugin in group}
    folders = {module: _folders_holding(module) for module in modules if module}
    return {_WORKER_VARIABLE: json.dumps([_scanned, folders])}


def _folders_holding(module: str) -> list[str]:
    from importlib.util import find_spec
    from pathlib import Path

    spec = find_spec(module)
    paths = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [str(Path(path).absolute().parent) for path in paths if path]


def inherit_from_parent() -> None:
    """In a worker, make the plug-ins that `worker_variables` described known and importable."""
    scanned, folders = json.loads(os.environ.get(_WORKER_VARIABLE, "[{}, {}]"))
    _scanned.update({group: [Plugin(*own) for own in found] for group, found in scanned.items()})
    if folders:
        sys.meta_path.append(_PluginFinder(folders))


class _PluginFinder:
    """Imports the plug-ins' own modules, and none of the libraries that are installed beside them.

    Those libraries may be for another Python, or clash with the worker's framework.
    """

    def __init__(self, folders: Mapping[str, list[str]]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._folders[name]) if name in self._folders else None
