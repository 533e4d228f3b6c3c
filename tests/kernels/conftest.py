import pytest
import torch

from kiln.kernels import cores, registry


@pytest.fixture(scope="module", params=registry.supported_variants())
def variant(request):
    """Runs a module's tests on each variant this CPU supports, on three threads, with fresh buffers poisoned."""
    allocate = torch.empty

    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        tensor.untyped_storage().fill_(0xFF)  # NaN in every float format, and -1 as an index
        return tensor

    def choose_again():
        registry.variant.cache_clear()
        registry.native.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(registry.VARIANT_VARIABLE, request.param)
        patch.setenv(cores.THREADS_VARIABLE, "3")
        patch.setattr(torch, "empty", poisoned)
        choose_again()
        assert registry.native().__name__.endswith(request.param)
        yield request.param
    choose_again()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
