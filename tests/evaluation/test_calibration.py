import json

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

from counterlens.agents.candidates import QuestionType
from counterlens.agents.decision import CandidateScores, decide
from counterlens.evaluation.fitting import Observation, fit_calibrators
from counterlens.execution.values import EvidenceSource
from counterlens.synthesis.starter import load_starter_store


def test_calibrate_writes_a_profile_that_is_tied_to_the_weights(cli, model_options, photo, tmp_path, tiny_qwen3_vl):
    rows = [
        {"id": index, "image": str(photo), "question": "What color is the circle? (A) red (B) blue", "answer": "red"}
        for index in range(20)
    ]
    gold_path = tmp_path / "gold.jsonl"
    gold_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    profile_path = tmp_path / "profile.json"
    options = "--out", profile_path, "--shots", 0, "--writer-questions", 2, *model_options
    outcome = cli("calibrate", "custom", gold_path, *options)
    assert outcome.status == 0, outcome.err
    profile = json.loads(profile_path.read_text())
    assert (profile["format"], list(profile["direct"]), list(profile["rationale_weights"])) == (2, ["choice"], ["own"])
    assert cli("run", photo, "Write a poem.", "--profile", profile_path, "--method", "red", *model_options).status == 0
    other_model = cli(
        "run", photo, "Write a poem.", "--profile", profile_path, "--method", "red", "--model", tiny_qwen3_vl
    )
    assert "made for the weights of" in other_model.err
    assert "--overwrite" in cli("calibrate", "custom", gold_path, "--out", profile_path).err


def test_a_pair_store_gives_both_sides_of_each_pair():
    from counterlens.evaluation.calibration import load_store_items

    store = load_starter_store()
    items = load_store_items(store.directory)
    pair = store.get_pair_at(0)
    assert len(items) == 2 * len(store)
    assert [(item.gold, item.group_id) for item in items[:2]] == [
        ((side.answer,), pair.id) for side in pair.sides.values()
    ]


def test_fitting_recovers_known_coefficients_and_ignores_the_share_of_yes():
    rng = np.random.default_rng(0)
    observations = []
    for source, evidence_scale in [(EvidenceSource.PRESENCE, 1.0), (EvidenceSource.MODEL, -0.3)]:
        for index in range(700):
            image_logit, evidence_logit = rng.normal(2, 2), rng.normal()  # the model is biased toward yes
            is_yes = rng.random() < expit(0.5 * image_logit + evidence_scale * evidence_logit - 1)
            if is_yes or rng.random() < 0.4:  # and so is the sample, which must not be learned
                logprobs = log_softmax([image_logit, 0]), log_softmax([evidence_logit, 0])
                scores = CandidateScores(QuestionType.BOOLEAN, [True, False], *logprobs)
                observations.append(Observation(index, scores, [is_yes, 1 - is_yes], source, 1.0))
    _, evidence = fit_calibrators(observations)
    expected = {"scale": 0.5, "weight": 2, "bias": -1, "coverage": 1}
    assert evidence["boolean/presence"].model_dump() == pytest.approx(expected, rel=0.35)
    assert evidence["boolean/model"].weight == 0


def test_confidence_allows_for_answers_that_no_stream_proposes():
    rng = np.random.default_rng(0)

    def draw_observation(index):
        logprobs = log_softmax(rng.normal(0, 2, 5))
        order = np.argsort(-logprobs)
        correctness = rng.multinomial(rng.random() < 0.6, softmax(logprobs[order]))
        return Observation(
            index, CandidateScores(QuestionType.NUMBER, [*range(5)], logprobs[order], np.zeros(5)), correctness
        )

    direct, _ = fit_calibrators([draw_observation(index) for index in range(300)])
    held_out = [draw_observation(index) for index in range(1000)]
    mean_confidence = np.mean([decide(each.scores, direct["number"], 0).confidence for each in held_out])
    assert mean_confidence == pytest.approx(np.mean([each.correctness[0] for each in held_out]), abs=0.06)
