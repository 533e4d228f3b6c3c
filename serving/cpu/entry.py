"""vLLM's entry points into the plugin. Both do nothing unless Kiln's launcher has named a target."""

import os

from kiln.core.host.startup import spare_full_collections
from kiln.serving.cpu.settings import TARGET_VARIABLE


def platform() -> str | None:
    if not os.environ.get(TARGET_VARIABLE):
        return None
    spare_full_collections()
    return "kiln.serving.cpu.platform.KilnPlatform"


def register() -> None:
    if os.environ.get(TARGET_VARIABLE):
        from kiln.serving.cpu.registrations import register_all

        register_all()
