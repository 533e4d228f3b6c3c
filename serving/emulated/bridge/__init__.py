"""A CPU in the place of Intel's PyTorch bridge. It needs only torch, since it runs in vLLM's Python.

The server of the backend `emulated` gets a copy of this folder under the name `habana_frameworks.torch`. Nothing else
does, and under its own name it does nothing.
"""

if __name__ == "habana_frameworks.torch":
    from .surface import install

    install(__name__)
