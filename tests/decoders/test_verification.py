import shutil

import pytest
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from counterlens.decoders.engine.sequence import Sequence


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_doctor_passes_for_a_correct_model(cli, model_directory, precision):
    result = cli("doctor", "--model", model_directory, "--precision", precision, "--json")
    assert (result.status, result.rows[0]["red"]["passed"]) == (0, True)


def test_doctor_fails_for_wrong_position_ids(cli, tiny_smolvlm, monkeypatch):
    initialize = Sequence.__init__

    def initialize_with_position_offset(sequence, *arguments):
        initialize(sequence, *arguments)
        sequence.position_offsets += 5

    monkeypatch.setattr(Sequence, "__init__", initialize_with_position_offset)
    assert cli("doctor", "--model", tiny_smolvlm, "--precision", "exact").status == 1


def test_doctor_names_the_backend_and_reports_each_check(cli, tiny_smolvlm):
    for backend, expected_backend in [("auto", "fast"), ("general", "general")]:
        (report,) = cli("doctor", "--model", tiny_smolvlm, "--backend", backend, "--json").rows
        assert report["backend"] == expected_backend
        assert all(report[name]["passed"] for name in ("lambda_0", "red", "candidates", "conversation", "json"))


def test_doctor_fails_for_a_template_that_drops_earlier_turns(cli, tiny_smolvlm, tmp_path):
    template_path = shutil.copytree(tiny_smolvlm, tmp_path / "copy") / "chat_template.jinja"
    template_path.write_text(template_path.read_text().replace("in messages", "in messages[-2:]"))
    result = cli("doctor", "--model", template_path.parent, "--precision", "exact", "--json")
    assert (result.status, result.rows[0]["red"]["passed"]) == (1, True)
    assert "dropped the message 'Be brief.'" in result.rows[0]["conversation"]["error"]


@pytest.mark.parametrize("bits_option", ["load_in_4bit", "load_in_8bit"])
def test_doctor_passes_for_a_quantized_checkpoint(cli, tiny_qwen3_vl, tmp_path, bits_option, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model_directory = shutil.copytree(tiny_qwen3_vl, tmp_path / "quantized")
    # These layers are narrower than a quantization block of 64.
    skipped_modules = ["model.visual", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head"]
    config = BitsAndBytesConfig(**{bits_option: True}, llm_int8_skip_modules=skipped_modules)
    model = AutoModelForImageTextToText.from_pretrained(tiny_qwen3_vl, quantization_config=config, device_map="cpu")
    model.save_pretrained(model_directory)
    result = cli("doctor", "--model", model_directory, "--device", "cpu", "--json")
    assert (result.status, result.rows[0]["kernel"]) == (0, "bitsandbytes")
