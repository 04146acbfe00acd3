from dataclasses import replace

import pytest

from counterlens.decoders.backends.native import load_native_backend
from counterlens.decoders.base import LocalModel
from counterlens.decoders.combiners import create_red_combiner
from counterlens.decoders.messages import create_user_prompt
from counterlens.decoders.types import SamplingParams
from counterlens.evaluation.response_cache import ResponseCache
from counterlens.images.loading import ImageInput


@pytest.fixture
def model(tiny_smolvlm):
    return load_native_backend(str(tiny_smolvlm))


def count_misses(caplog):
    return caplog.messages.count("Response cache miss")


def test_a_sweep_decodes_once_for_the_weights_that_agree(model, photo, caplog):
    caplog.set_level("DEBUG", "counterlens.evaluation")
    combiners = tuple(map(create_red_combiner, [0, 1e-5, 1000]))
    cached_model = ResponseCache(combiners).wrap_model(model, "tiny")
    streams = create_user_prompt(ImageInput.read(photo), "What?"), create_user_prompt("A ball. What?")
    for combiner in combiners:
        actual = cached_model.generate_combined(streams, combiner, SamplingParams(6))
        expected = model.generate_combined(streams, combiner, SamplingParams(6))
        assert (actual.text, actual.confidence) == (expected.text, pytest.approx(expected.confidence, rel=0.05))
    assert count_misses(caplog) == 2


def test_scores_are_cached_by_prompt_resolution_and_candidates(model, photo, caplog):
    caplog.set_level("DEBUG", "counterlens.evaluation")
    cached_model = ResponseCache().wrap_model(model, "tiny")
    image = ImageInput.read(photo)
    for edge, candidates in [(None, "ab"), (None, "ab"), (64, "ab"), (None, "ac")]:
        [scores] = cached_model.score_candidates([(create_user_prompt(replace(image, edge=edge), "?"), [*candidates])])
        assert len(scores) == 2
    assert (isinstance(cached_model, LocalModel), count_misses(caplog)) == (True, 3)
