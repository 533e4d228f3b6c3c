from contextlib import contextmanager

import torch


@contextmanager
def one_thread():
    """The last bit of a float32 product can depend on how many threads shared it, in one process as in several."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
