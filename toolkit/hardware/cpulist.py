"""The kernel's two ways of writing a set of CPUs: `0-3,8` and `0000010f`."""

import re
from collections.abc import Iterable
from itertools import groupby

MAX_CPUS = 16384

_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")


def parse_list(text: str) -> frozenset[int]:
    """Read `0-3,8`. Raises ValueError on anything else."""
    cpus: set[int] = set()
    for part in set(text.replace(",", " ").split()):
        match = _RANGE.fullmatch(part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MAX_CPUS:
            raise ValueError(f"{text[:40]!r} is not a list of CPUs below {MAX_CPUS}")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(cpus)


def parse_mask(text: str) -> frozenset[int]:
    """Read `00000000,0000010f`. Raises ValueError on anything else."""
    if not re.fullmatch(r"[0-9a-fA-F]+(,[0-9a-fA-F]+)*", text):
        raise ValueError(f"{text[:40]!r} is not a mask of CPUs")
    mask = int(text.replace(",", ""), 16)
    if mask.bit_length() > MAX_CPUS:
        raise ValueError(f"a mask names more than {MAX_CPUS} CPUs")
    return frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def format_list(cpus: Iterable[int]) -> str:
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(cpus))), lambda pair: pair[1] - pair[0]):
        run = [cpu for _, cpu in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(parts)
