from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from huggingface_hub import constants
from transformers import AutoConfig, AutoTokenizer, BertConfig

from counterlens.errors import SetupError
from counterlens.runtime.hub import load_pretrained


def test_missing_tokenizer_files_trigger_a_download_or_an_error(tmp_path, tiny_smolvlm):
    BertConfig().save_pretrained(tmp_path)

    def load_tokenizer(name, local_files_only=False, **options):
        return AutoTokenizer.from_pretrained(tmp_path if local_files_only else tiny_smolvlm)

    assert len(load_pretrained(load_tokenizer, "any")) > 256
    with pytest.raises(SetupError, match="tokenizer files are missing"):
        load_pretrained(AutoTokenizer.from_pretrained, str(tmp_path))


def test_concurrent_loads_restore_hub_settings(tiny_smolvlm):
    initial_flag = constants.HF_HUB_DISABLE_TELEMETRY
    with ThreadPoolExecutor(16) as executor:
        configs = list(executor.map(partial(load_pretrained, AutoConfig.from_pretrained), [tiny_smolvlm] * 64))
    assert {config.model_type for config in configs} == {"idefics3"}
    assert constants.HF_HUB_DISABLE_TELEMETRY is initial_flag
