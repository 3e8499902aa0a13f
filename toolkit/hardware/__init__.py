"""What a CPU is and how to place work on it.

Workers import this before any framework, so third-party imports stay inside functions.
"""

from toolkit.hardware.detection import detect
from toolkit.hardware.layouts import (
    Layout,
    default_threads,
    plan_layout,
    propose_layouts,
    thread_settings,
)
from toolkit.hardware.machine import CoreGroup, Machine
from toolkit.hardware.pinning import pin
from toolkit.hardware.readers.saved import save_machine

__all__ = [
    "CoreGroup",
    "Layout",
    "Machine",
    "default_threads",
    "detect",
    "pin",
    "plan_layout",
    "propose_layouts",
    "save_machine",
    "thread_settings",
]
