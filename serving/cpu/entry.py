"""vLLM's entry points into the plugin. Both do nothing unless Kiln's launcher has named a target."""

import os

from kiln.serving.cpu.settings import TARGET_VARIABLE


def platform() -> str | None:
    return "kiln.serving.cpu.platform.KilnPlatform" if os.environ.get(TARGET_VARIABLE) else None


def register() -> None:
    if os.environ.get(TARGET_VARIABLE):
        from kiln.serving.cpu.registrations import register_all

        register_all()
