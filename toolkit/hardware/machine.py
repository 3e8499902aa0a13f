"""The Machine record and its JSON form."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from toolkit.errors import InputError, plural
from toolkit.hardware.cpulist import MAX_CPUS, format_list, parse_list


@dataclass(frozen=True)
class CoreGroup:
    """Allowed cores of one kind that share a NUMA node and an L3 cache."""

    cores: tuple[tuple[int, ...], ...]
    """The allowed logical CPUs of each physical core."""
    numa_node: int | None = None
    l3_group: int | None = None
    efficiency: bool = False


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A CPU's identity, features, topology and limits. None means unknown.

    Counts describe all online CPUs. Only `usable_cpus`, `allowed_cpus` and `core_groups` reflect
    the limits on the process.
    """

    arch: str
    vendor: str | None = None
    microarch: str | None = None
    model_name: str | None = None
    generation: str | None = None
    features: tuple[str, ...] = ()
    sockets: int | None = None
    numa_nodes: int | None = None
    l3_groups: int | None = None
    physical_cores: int | None = None
    logical_cpus: int | None = None
    threads_per_core: int | None = None
    efficiency_cores: int | None = None
    usable_cpus: int | None = None
    allowed_cpus: tuple[int, ...] | None = None
    cpu_quota: float | None = None
    memory_bytes: int | None = None
    memory_limit_bytes: int | None = None
    numa_cpus: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """Each NUMA node's number, with its online CPUs."""
    core_groups: tuple[CoreGroup, ...] = ()
    """Empty where it is not known which CPUs share a core; layouts are then unpinned."""

    def __contains__(self, feature: object) -> bool:
        return feature in self.features

    @property
    def name(self) -> str:
        return self.microarch or self.model_name or self.arch

    @property
    def usable_memory_bytes(self) -> int | None:
        return min(filter(None, (self.memory_bytes, self.memory_limit_bytes)), default=None)

    def summary(self) -> str:
        text = self.model_name or " ".join(filter(None, (self.vendor, self.arch)))
        details = [part for part in (self.microarch, self.generation) if part and part != text]
        if details:
            text += f" ({', '.join(details)})"
        if self.usable_cpus:
            text += f", {plural(self.usable_cpus, 'usable CPU')}"
        return text

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "features": list(self.features),
            "allowed_cpus": format_list(self.allowed_cpus) if self.allowed_cpus else None,
            "numa_cpus": {str(node): format_list(cpus) for node, cpus in self.numa_cpus},
            "core_groups": [
                {
                    "numa_node": group.numa_node,
                    "l3_group": group.l3_group,
                    "efficiency": group.efficiency,
                    "cores": " ".join(map(format_list, group.cores)),
                }
                for group in self.core_groups
            ],
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Machine":
        """Read what `to_json` wrote. Unknown keys are ignored, and only `arch` is required."""
        hint = "Write it again with `toolkit detect --save FILE`."
        if not document.get("arch"):
            raise InputError("The machine's description has no 'arch'.", hint)
        values = {}
        for key, (read, expected) in _READERS.items():
            if document.get(key) is None:
                continue
            try:
                values[key] = read(document[key])
            except (ValueError, TypeError, KeyError, OverflowError):
                found = repr(document[key])[:60]
                raise InputError(
                    f"The machine's {key!r} must be {expected}, not {found}.", hint
                ) from None
        return cls(**values)


def _require_type(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError
    return value


def _number_reader(low: float, high: float, *kinds: type) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not low <= _require_type(value, *kinds) <= high:
            raise ValueError
        return value

    return read


def _read_text(value: Any) -> str:
    return str(_require_type(value, str))


def _read_cpus(value: Any) -> tuple[int, ...]:
    return tuple(sorted(parse_list(_read_text(value))))


def _read_features(value: Any) -> tuple[str, ...]:
    return tuple(sorted(set(map(_read_text, _require_type(value, list, tuple)))))


def _read_numa_cpus(value: Any) -> tuple[tuple[int, tuple[int, ...]], ...]:
    return tuple(
        sorted((int(node), _read_cpus(cpus)) for node, cpus in _require_type(value, dict).items())
    )


def _read_core_groups(value: Any) -> tuple[CoreGroup, ...]:
    groups = tuple(
        CoreGroup(
            cores=tuple(map(_read_cpus, _read_text(group["cores"]).split())),
            numa_node=_require_type(group["numa_node"], int, type(None)),
            l3_group=_require_type(group["l3_group"], int, type(None)),
            efficiency=_require_type(group["efficiency"], bool),
        )
        for group in _require_type(value, list)
    )
    cpus = [cpu for group in groups for core in group.cores for cpu in core]
    if len(cpus) != len(set(cpus)) or not all(g.cores and all(g.cores) for g in groups):
        raise ValueError
    return groups


_COUNTS = ("sockets", "numa_nodes", "l3_groups", "physical_cores", "logical_cpus")
_COUNT = (_number_reader(1, MAX_CPUS, int), f"a whole number from 1 to {MAX_CPUS}")
_BYTES = (_number_reader(0, 2**63, int), "a whole number of bytes")
# For each key: the function that reads it, and what it must be. pydantic would do this, but
# `toolkit detect` stays quick by not importing it.
_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(
        ("arch", "vendor", "microarch", "model_name", "generation"), (_read_text, "text")
    ),
    **dict.fromkeys((*_COUNTS, "threads_per_core", "usable_cpus"), _COUNT),
    **dict.fromkeys(("memory_bytes", "memory_limit_bytes"), _BYTES),
    "features": (_read_features, "a list of flag names"),
    "efficiency_cores": (_number_reader(0, MAX_CPUS, int), f"a whole number up to {MAX_CPUS}"),
    "allowed_cpus": (_read_cpus, "a CPU list such as '0-3,8'"),
    "cpu_quota": (_number_reader(0, 2**63, int, float), "a number of CPUs"),
    "numa_cpus": (_read_numa_cpus, "a map from node numbers to CPU lists"),
    "core_groups": (_read_core_groups, "a list of groups of distinct cores"),
}
