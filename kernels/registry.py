"""Which implementation of the kernels this process runs."""


def variant() -> str:
    return "reference"
