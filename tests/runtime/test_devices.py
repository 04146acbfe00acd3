"""Device selection and weight placement."""

import pytest
import torch

from counterlens.errors import SetupError
from counterlens.runtime.devices import (
    CPU_MODEL,
    get_device_map_options,
    resolve_model_name,
    select_default_model,
    select_device,
    select_dtype,
)


@pytest.mark.parametrize("name", ["tpu", "cuda:99", "cuda:x", "cpu:all"])
def test_error_names_a_missing_device(name):
    with pytest.raises(SetupError, match=f"device {name}"):
        select_device(name)


def test_cpu_activations_are_fp32():
    assert select_dtype(torch.device("cpu"), exact=False) is torch.float32


def test_device_map_reserves_memory_for_the_cache_on_each_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: ([1000, 500][index], 1000))
    assert get_device_map_options("cuda:all") == {"device_map": "balanced", "max_memory": {0: 800, 1: 400}}


@pytest.mark.parametrize(
    ("free_gigabytes", "dtype", "expected_name"),
    [
        (80, torch.float32, "Qwen/Qwen3-VL-8B-Instruct"),
        (24, torch.bfloat16, "Qwen/Qwen3-VL-8B-Instruct"),
        (24, torch.float32, "Qwen/Qwen3-VL-4B-Instruct"),
        (15, torch.bfloat16, "Qwen/Qwen3-VL-4B-Instruct"),
        (15, torch.float32, "Qwen/Qwen3-VL-2B-Instruct"),
        (8, torch.bfloat16, "Qwen/Qwen3-VL-2B-Instruct"),
        (8, torch.float32, CPU_MODEL),
    ],
)
def test_default_model_fits_the_free_memory_in_its_data_type(free_gigabytes, dtype, expected_name):
    assert select_default_model(free_gigabytes * 10**9, dtype) == expected_name


def test_named_model_overrides_the_default():
    assert resolve_model_name(None, "cpu", "exact") == CPU_MODEL
    assert resolve_model_name("someone/model", "cpu") == "someone/model"
