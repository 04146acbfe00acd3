"""A download or a load delays neither inference nor another download."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import BertConfig, BertForMaskedLM, modeling_utils

from counterlens.runtime.compute_thread import submit_to_compute_thread
from counterlens.runtime.hub import load_pretrained, load_pretrained_model

TIMEOUT_SECONDS = 60


@pytest.fixture
def model_directory(tmp_path):
    config = BertConfig(vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    BertForMaskedLM(config).save_pretrained(tmp_path)
    return str(tmp_path)


def test_download_blocks_neither_another_load_nor_the_compute_thread(model_directory):
    download_started = threading.Event()
    download_finished = threading.Event()

    def download_model(name, local_files_only=False, **options):
        if local_files_only:
            raise OSError("not cached")
        download_started.set()
        return download_finished.wait(TIMEOUT_SECONDS)

    with ThreadPoolExecutor(1) as executor:
        download = executor.submit(load_pretrained, download_model, "large/model")
        download_started.wait(TIMEOUT_SECONDS)
        assert load_pretrained_model(BertForMaskedLM, model_directory).config.vocab_size == 16
        assert submit_to_compute_thread(lambda: 1).result(TIMEOUT_SECONDS) == 1
        download_finished.set()
        assert download.result() is True


def test_compute_thread_never_sees_the_default_dtype_of_a_load(model_directory):
    dtype_futures = []

    class ObservedModel(BertForMaskedLM):
        def __init__(self, config):
            assert torch.get_default_dtype() == torch.bfloat16
            dtype_futures.append(submit_to_compute_thread(torch.get_default_dtype))
            with pytest.raises(TimeoutError):
                dtype_futures[0].result(0.1)
            super().__init__(config)

    load_pretrained_model(ObservedModel, model_directory, dtype=torch.bfloat16)
    assert dtype_futures[0].result(TIMEOUT_SECONDS) == torch.float32


def test_concurrent_loads_on_any_thread_tie_their_weights_and_restore_global_state(model_directory):
    original_function = modeling_utils.local_torch_dtype

    def load_model():
        return load_pretrained_model(BertForMaskedLM, model_directory, dtype=torch.bfloat16)

    with ThreadPoolExecutor(4) as executor:
        futures = [submit(load_model) for submit in [executor.submit, submit_to_compute_thread] * 4]
        models = [future.result(TIMEOUT_SECONDS) for future in futures]
    assert all(model.get_output_embeddings().weight is model.get_input_embeddings().weight for model in models)
    assert torch.get_default_dtype() == torch.float32
    assert modeling_utils.local_torch_dtype is original_function
