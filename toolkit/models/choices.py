"""A folder that holds one model as several Bundles, and the choice among them for a CPU.

An image's entry point imports this module, so it must import neither NumPy nor a framework.
"""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, ValidationError

from toolkit.bundle import MAX_INFO_BYTES, FileName, Record
from toolkit.errors import InputError, SystemFault
from toolkit.hardware import Machine
from toolkit.hardware.features import int8_kernels
from toolkit.models.tuned import machine_kind
from toolkit.techniques import techniques_in

CHOICES_FILE = "choices.json"


class TunedOn(Record):
    """The CPU that a Bundle was tuned for."""

    name: str
    # Those of its flags that decide which kernels run.
    features: tuple[str, ...]
    # These three are known only if the timings were taken on that CPU.
    model_name: str | None = None
    machine_kind: str | None = None
    speedup: float | None = None


class Choice(Record):
    """One Bundle on one backend, and what a CPU must have to run it correctly."""

    folder: FileName
    model_file: FileName
    variant: str
    backend: str
    # The names of the image's targets that can run it.
    targets: tuple[str, ...]
    needs_all: tuple[str, ...] = ()
    needs_any: tuple[str, ...] = ()
    tuned_on: TunedOn | None = None
    # The environment variables of the backend's build.
    env: dict[str, str] = Field(default={})

    def lacking(self, machine: Machine) -> list[str]:
        """Return the flags that it needs and `machine` does not have."""
        missing = [flag for flag in self.needs_all if flag not in machine]
        if self.needs_any and not any(flag in machine for flag in self.needs_any):
            missing.append(self.needs_any[0])
        return missing


class Chosen(NamedTuple):
    model: str
    choice: Choice
    cpu: str
    reason: str

    def __str__(self) -> str:
        own = self.choice
        return (
            f"{self.model}: chose {own.variant} on {own.backend} ({own.folder}) for this CPU "
            f"({self.cpu}), as {self.reason}."
        )


class Choices(Record):
    """The content of `choices.json`."""

    format_version: Literal[1] = 1
    name: str
    choices: tuple[Choice, ...] = Field(min_length=1)

    def choose(self, machine: Machine) -> Chosen:
        """Return the fastest of those that are right on `machine`. A tie goes to the earlier."""
        right = [own for own in self.choices if not own.lacking(machine)]
        if not right:
            targets = dict.fromkeys(name for own in self.choices for name in own.targets)
            missing = min((own.lacking(machine) for own in self.choices), key=len)
            raise SystemFault(
                f"This image has {self.name} for {', '.join(targets)}, and this CPU "
                f"({machine.name}) lacks {', '.join(missing)}.",
                "Add this CPU to the image: `toolkit build --target CAPTURE`, where CAPTURE is "
                "what `toolkit detect --save` writes here.",
            )
        best = max(right, key=lambda own: (_evidence(own, machine), _by_rule(own, machine)))
        return Chosen(self.name, best, machine.name, _reason(best, machine, len(right)))


def read_choices(folder: Path) -> Choices:
    with (folder / CHOICES_FILE).open("rb") as stream:
        return parse_choices(stream.read(MAX_INFO_BYTES), folder)


def parse_choices(content: bytes, folder: object) -> Choices:
    try:
        return Choices.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the document"
        raise InputError(
            f"{folder}/{CHOICES_FILE} cannot be read: {place}: {problem['msg']}.",
            "Upgrade toolkit if a later one wrote it, or build the image again.",
        ) from None


class _Evidence(NamedTuple):
    """How much a Bundle's tuning says about a machine. The earlier fields count for more."""

    is_same_kind: bool = False
    is_same_model: bool = False
    is_same_microarch: bool = False
    # Timings carry over only to a CPU that has all the instructions that they were taken with.
    carries_over: bool = False
    shared_features: int = 0
    speedup: float = 0.0


def _evidence(choice: Choice, machine: Machine) -> _Evidence:
    tuned = choice.tuned_on
    if tuned is None or not all(flag in machine for flag in tuned.features):
        return _Evidence()
    is_same_microarch = tuned.name == machine.name
    return _Evidence(
        is_same_kind=tuned.machine_kind == machine_kind(machine),
        # Virtual machines give many generations one name, such as "AMD EPYC".
        is_same_model=is_same_microarch and (tuned.model_name or "") == machine.model_name,
        is_same_microarch=is_same_microarch,
        carries_over=True,
        shared_features=len(tuned.features),
        speedup=tuned.speedup or 0.0,
    )


def _by_rule(choice: Choice, machine: Machine) -> tuple[int, int, bool, bool]:
    """Rank by the speed that a variant usually has, and then by how closely it fits the CPU."""
    ranks = {"int4": 3, "int8": 2 if int8_kernels(machine) else -1, "bf16": 1}
    words = techniques_in(choice.variant)
    precision = next((ranks[word] for word in words if word in ranks), 0)
    # Where they cannot overflow, 8-bit weights are as fast as 7-bit ones and closer to float.
    return precision, len(words), bool(choice.needs_any), machine.name in choice.targets


def _reason(choice: Choice, machine: Machine, count: int) -> str:
    if count == 1:
        return "no other in the image is right here"
    evidence, tuned = _evidence(choice, machine), choice.tuned_on
    if tuned and evidence.carries_over:
        if evidence.is_same_microarch:
            return "it was tuned for this kind of CPU"
        return f"it was tuned for {tuned.name}, which is the most similar"
    return f"it should be the fastest of the {count} that are right here"
