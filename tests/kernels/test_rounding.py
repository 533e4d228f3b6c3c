import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kiln.kernels.fp8 import reference_to_fp8, rounded_rows, to_fp8
from kiln.kernels.maxabs import column_maxabs, reference_column_maxabs

pytestmark = pytest.mark.usefixtures("variant")
DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


def assert_same_codes(actual, expected):
    nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), nan)
    assert torch.equal(actual.view(torch.uint8)[~nan], expected.view(torch.uint8)[~nan])


@pytest.mark.parametrize("limit", [240, 448])
@pytest.mark.parametrize("scale", [1.0, 2.0**-8, 16.0, 0.0371, 3.0, 2.0**-55])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_input_rounds_as_the_reference(dtype, scale, limit):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(64, -1)
    assert_same_codes(to_fp8(x, scale, limit), reference_to_fp8(x, scale, limit))


def test_known_values():
    x = torch.tensor([250.0, -1e9, 17.0, 19.0, 2.0**-10, 1.5 * 2.0**-9, torch.inf])
    assert to_fp8(x, 1.0, 240).float().tolist() == [240, -240, 16, 20, 0, 2.0**-8, 240]
    assert to_fp8(x, 1.0, 448).float().tolist() == [256, -448, 16, 20, 0, 2.0**-8, 448]


@given(st.integers(0, 70), st.integers(1, 300), DTYPES, st.booleans())
def test_a_scale_per_row(rows, columns, dtype, transposed):
    x = (torch.randn(columns, rows).T if transposed else torch.randn(rows, columns + 3)[:, 3:]).to(dtype)
    scale = torch.rand(rows, 1) * 0.02 + 1e-4
    assert_same_codes(to_fp8(x, scale, 240), reference_to_fp8(x, scale, 240))


@pytest.mark.parametrize(("shape", "scale_shape"), [((), ()), ((5,), (1,)), ((2, 3, 5), (2, 3, 1)), ((4, 4), (4,))])
def test_scales_broadcast_as_in_torch(shape, scale_shape):
    x, scale = torch.randn(shape), torch.rand(scale_shape) + 0.01
    assert_same_codes(to_fp8(x, scale, 448), reference_to_fp8(x, scale, 448))


def test_other_devices_take_the_reference():
    x = torch.zeros(3, 5, device="meta")
    assert to_fp8(x, 1.0, 240).is_meta
    assert column_maxabs(x).is_meta


def test_a_limit_of_no_gaudi_is_refused():
    with pytest.raises(ValueError, match="240 or 448"):
        to_fp8(torch.ones(2, 2), 1.0, 256)


@given(st.integers(0, 40), st.integers(1, 7000), DTYPES)
def test_maxabs_equals_the_reference(rows, columns, dtype):
    x = torch.randn(rows, columns + 1).to(dtype)[:, 1:]
    assert torch.equal(column_maxabs(x), reference_column_maxabs(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_maxabs_keeps_nan_and_infinity(dtype):
    x = torch.tensor([[torch.nan, 1, -torch.inf, -3], [torch.inf, -torch.nan, 2, 2]], dtype=dtype)
    torch.testing.assert_close(column_maxabs(x), torch.tensor([torch.nan, torch.nan, torch.inf, 3]), equal_nan=True)


@given(st.integers(0, 20), st.integers(1, 300), st.sampled_from([None, 2.0**-6, 0.37]), st.sampled_from([240, 448]))
def test_rounded_rows_are_what_the_codes_stand_for(rows, columns, scale, limit):
    x = 8 * torch.randn(rows, columns + 1)[:, 1:]
    scales = scale or (x.abs().amax(1, keepdim=True) + 1e-8) / limit
    assert torch.equal(rounded_rows(x, scale, limit), reference_to_fp8(x, scales, limit).float() * scales)
