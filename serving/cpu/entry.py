"""vLLM's entry points into the plugin."""


def platform() -> str | None:
    return None


def register() -> None:
    pass
