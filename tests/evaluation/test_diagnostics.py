import torch
from PIL import Image

from benchmarks.stock import StockBaseline
from counterlens.decoders.attribution import compute_contributions
from counterlens.decoders.loading import load_engine
from counterlens.decoders.messages import create_user_prompt
from counterlens.images.loading import ImageInput
from tests.tiny_models import save_mistral3


def test_explain_gives_support_attention_and_swaps(cli, model_options, photo):
    report = cli("explain", photo, "What is it?", "--stronger", "A red circle.", "--json", *model_options).rows[0]
    assert "".join(token["text"] for token in report["support"]).strip() == report["swap"]["own"]["red"]
    assert list(report["swap"]) == ["own", "stronger", "random"]
    shares = report["attention"]
    assert (shares["image"]["rationale"], shares["rationale"]["image"]) == (0, 0)
    assert min(shares["image and rationale"].values()) > 0
    assert "Attention" in cli("explain", photo, "What is it?", *model_options).out


@torch.inference_mode()
def test_contributions_equal_the_formula_on_stock_attention_weights(tiny_smolvlm, photo):
    baseline = StockBaseline(tiny_smolvlm)
    output_token_ids = [70, 71, 72]
    values = []
    baseline.model.set_attn_implementation("eager")
    attention = baseline.model.get_decoder().layers[1].self_attn
    attention.v_proj.register_forward_hook(
        lambda module, inputs, output: values.append(output[0].unflatten(1, (2, 16)))
    )
    inputs = baseline.create_inputs((Image.open(photo), "Why?"))
    input_ids = torch.cat([inputs["input_ids"], torch.tensor([output_token_ids[:-1]])], dim=1)
    attention_weights = baseline.model(
        input_ids, pixel_values=inputs["pixel_values"], output_attentions=True
    ).attentions[1][0, :, -3:]
    head_projections = attention.o_proj.weight.split(16, dim=1)
    expected = sum(
        attention_weights[head].sum(0) * (values[0][:, head // 2] @ head_projections[head].T).norm(dim=1)
        for head in range(4)
    )
    _, contributions = compute_contributions(
        load_engine(tiny_smolvlm, "exact", "cpu"), create_user_prompt(ImageInput.read(photo), "Why?"), output_token_ids
    )
    torch.testing.assert_close(contributions, expected[:-2], atol=1e-4, rtol=1e-3)


def test_explain_omits_only_the_attention_on_the_general_backend(cli, photo, tmp_path):
    options = "--model", save_mistral3(tmp_path), "--answer-tokens", 3, "--rationale-tokens", 3, "--json"
    (report,) = cli("explain", photo, "What is it?", *options).rows
    assert (report["attention"], len(report["support"])) == ({}, 3)
    assert "fast engine" in report["attention_error"]
