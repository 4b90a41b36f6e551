"""Selection of the device, the precision and the matmul backend."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import needs_gpu

from antiexplore.engine import devices
from antiexplore.engine.devices import (
    MIN_ONEDNN_FLOPS,
    choose_device,
    list_usable_gpus,
    use_fastest_matmul_backend,
)
from antiexplore.launcher.local import assign_worker_devices
from antiexplore.utils.errors import UserError

CPU = torch.device("cpu")
SIZES = st.sampled_from([6, 23, 100, 256])
UNUSABLE_GPU_CASES = pytest.mark.parametrize(
    ("driver_error", "cause"), [("The NVIDIA driver is too old", "too old"), (None, "capability 6.1")]
)


@pytest.fixture
def mock_gpus(monkeypatch):
    """A function that makes torch report GPUs with the given compute capabilities."""

    def patch_cuda(*capabilities, architectures="sm_75 sm_80 sm_86 sm_90", driver_error=None):
        def initialize_cuda():
            if driver_error:
                raise RuntimeError(driver_error)

        monkeypatch.setattr("torch.cuda.init", initialize_cuda)
        monkeypatch.setattr("torch.cuda.device_count", lambda: len(capabilities))
        monkeypatch.setattr("torch.cuda.get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr("torch.cuda.get_arch_list", architectures.split)
        devices._warn_once.cache_clear()

    return patch_cuda


@UNUSABLE_GPU_CASES
def test_auto_falls_back_to_cpu_and_warns_once_for_an_unusable_gpu(mock_gpus, capsys, driver_error, cause):
    mock_gpus((6, 1), driver_error=driver_error)
    assert choose_device("auto").type == "cpu"
    assert assign_worker_devices("auto", 2) == ["cpu", "cpu"]
    assert capsys.readouterr().err.count(cause) == 1


@UNUSABLE_GPU_CASES
@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_requesting_an_unusable_gpu_raises_with_the_cause(mock_gpus, name, driver_error, cause):
    mock_gpus((6, 1), driver_error=driver_error)
    with pytest.raises(UserError, match=f"cannot use cuda:0.*{cause}"):
        choose_device(name)


def test_auto_and_cuda_select_the_first_usable_gpu(mock_gpus):
    mock_gpus((6, 1), (8, 9), (9, 0))
    assert str(choose_device("auto")) == str(choose_device("cuda")) == "cuda:1"


def test_workers_are_assigned_only_to_usable_gpus(mock_gpus):
    mock_gpus((6, 1), (8, 9), (9, 0))
    assert assign_worker_devices("auto") == ["cuda:1", "cuda:2"]
    assert assign_worker_devices("cuda:2", 2) == ["cuda:2", "cuda:2"]


def test_requesting_a_nonexistent_gpu_raises(mock_gpus):
    mock_gpus((6, 1), (8, 9), (9, 0))
    with pytest.raises(UserError, match="no device 'cuda:3'"):
        choose_device("cuda:3")


@pytest.mark.parametrize(
    ("architectures", "compatible"),
    [
        ("sm_86", [(8, 6), (8, 9)]),
        ("sm_80 compute_100", [(8, 0), (8, 6), (8, 9), (10, 0), (10, 3), (12, 0)]),
        ("sm_100a", [(10, 0)]),
        ("compute_100f", [(10, 0), (10, 3)]),
    ],
)
def test_usable_gpus_follow_cuda_compatibility_rules(mock_gpus, architectures, compatible):
    capabilities = [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)]
    mock_gpus(*capabilities, architectures=architectures)
    assert list_usable_gpus() == [f"cuda:{capabilities.index(capability)}" for capability in compatible]


def test_choosing_the_cpu_does_not_query_cuda(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", pytest.fail)
    assert choose_device("cpu").type == "cpu"


@needs_gpu
@pytest.mark.slow
def test_choosing_a_gpu_creates_no_cuda_context():
    script = """
import torch
from antiexplore.engine.devices import choose_device
assert choose_device("auto").type == "cuda"
assert not any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@given(st.sampled_from([1, 3]), SIZES, SIZES, SIZES, st.booleans())
def test_matmul_backend_keeps_float32_accuracy(matrix_count, m, k, n, is_transposed):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(matrix_count, size, k, generator=generator) for size in (m, n))
    right = right.mT if is_transposed else right.mT.contiguous()
    expected = left.double() @ right.double()
    for matmul in torch.bmm, lambda left, right: torch.stack(list(map(torch.mm, left, right))):
        actual = use_fastest_matmul_backend(matmul, CPU, MIN_ONEDNN_FLOPS)(left, right)
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=5e-4)  # bfloat16 would give 1e-2


@pytest.mark.parametrize(
    ("has_bfloat16", "has_amx", "flops", "is_enabled"),
    [
        (True, False, 1e9, True),
        (True, True, 1e9, False),
        (False, False, 1e9, False),
        (True, False, 1e3, False),
    ],
)
def test_onednn_is_enabled_only_during_large_matmuls_without_amx(
    monkeypatch, has_bfloat16, has_amx, flops, is_enabled
):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: has_bfloat16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    backend = torch.backends.mkldnn.matmul
    original_precision = backend.fp32_precision

    def raise_current_precision():
        raise LookupError(backend.fp32_precision)

    with pytest.raises(LookupError, match="bf16" if is_enabled else original_precision):
        use_fastest_matmul_backend(raise_current_precision, CPU, flops)()
    assert backend.fp32_precision == original_precision
