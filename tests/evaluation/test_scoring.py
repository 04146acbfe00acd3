import base64
import json
from dataclasses import replace

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.language_models import FakeListChatModel
from pyarrow import parquet

from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.datasets.table_writer import encode_table
from counterlens.decoders.backends.langchain import LangChainBackend
from counterlens.errors import InputError
from counterlens.evaluation.judge import ModelJudge
from counterlens.evaluation.scoring import score_file
from counterlens.evaluation.summary import compute_calibration_error, compute_confidence_interval
from counterlens.evaluation.tasks import TASKS, sample_items

REVIEWS = [f"llava-bench-wild_review{number}.jsonl" for number in (1, 2, 3)]
MMBENCH = "mmbench_dev_20230712.xlsx"
TEXTVQA = "benchmarks/textvqa/val_gold_answers_with_third_party_predictions.json"


@pytest.mark.parametrize(
    ("task_name", "answers", "gold", "grades", "metric_name", "expected", "count"),
    [
        ("gqa", "gqa.jsonl", "gqa-testdev/testdev_balanced_questions.json", [], "accuracy", 63.65, 6258),
        ("pope", "pope.jsonl", "benchmarks/pope/coco-2023", [], "f1", 85.95, 8910),
        ("mme", "mme.jsonl", "benchmarks/mme/Your_Results", [], "perception", 1531.32, 2374),
        ("textvqa", "textvqa.jsonl", TEXTVQA, [], "accuracy", 61.25, 5000),
        ("scienceqa", "scienceqa_output.json", "benchmarks/scienceqa/llava_test_CQM-A.json", [], "image", 71.64, 4241),
        ("mmbench", MMBENCH, f"recorded-answers/{MMBENCH}", [], "accuracy", 67.69, 4377),
        ("llava-bench", "llava-bench-wild.jsonl", "benchmarks/llava-bench/questions.jsonl", REVIEWS, "score", 72.5, 60),
        ("mm-vet", "mm-vet.json", "benchmarks/mm-vet/mm-vet.json", ["mm-vet_gpt4_grades.json"], "accuracy", 36.3, 218),
    ],
)
def test_llavas_recorded_answers_get_their_known_scores(
    cli, data_directory, task_name, answers, gold, grades, metric_name, expected, count
):
    recorded = data_directory / "recorded-answers"
    options = [f"--grades={recorded / name}" for name in grades]
    result = cli("score", task_name, recorded / answers, "--gold", data_directory / gold, "--json", *options)
    assert (result.status, result.rows[0]["scored"]) == (0, count)
    assert result.rows[0][metric_name] == pytest.approx(expected, abs=0.05 if grades else 0.011)


@pytest.mark.parametrize(
    ("task_name", "gold", "count"),
    [
        ("gqa", "gqa-val/scene_questions.json", 1457),
        ("gqa-ood", "gqa-testdev", 1501),
        ("seed", "benchmarks/seed/GPT-4V.json", 17989),
        ("scienceqa", "benchmarks/scienceqa/llava_test_CQM-A.json", 4241),
        ("mmbench", f"recorded-answers/{MMBENCH}", 4377),
        ("mme", "benchmarks/mme/Your_Results", 2374),
        ("hallusionbench", "benchmarks/hallusionbench/HallusionBench.json", 1129),
        ("pope", "benchmarks/pope/gqa", 9000),
        ("mm-vet", "benchmarks/mm-vet/mm-vet.json", 218),
        ("llava-bench", "benchmarks/llava-bench/questions.jsonl", 60),
        ("mmhal", "benchmarks/mmhal/mmhal-bench_answer_template.json", 96),
        ("bingo", "benchmarks/bingo/annotation.jsonl", 586),
        ("pairs", "counterfactual-photos/questions.jsonl", 160),
        ("custom", "domains/docvqa/train.jsonl", 158),
        ("docvqa", "domains/docvqa/train.jsonl", 158),
        ("stvqa", "domains/stvqa/train.jsonl", 70),
        ("chartqa", "domains/chartqa/train.jsonl", 153),
        ("sroie", "domains/sroie/train.jsonl", 84),
        ("openalpr", "domains/plates/train.jsonl", 35),
        ("tabmwp", "domains/tabmwp/train.jsonl", 60),
        ("clevr", "domains/clevr/train.jsonl", 33),
    ],
)
def test_a_perfect_answers_file_for_a_published_file_gets_the_best_score(
    data_directory, tmp_path, task_name, gold, count
):
    metrics = score_perfect_answers(task_name, data_directory / gold, tmp_path)
    assert next(iter(metrics.values())) == {"mmhal": 6, "bingo": 5, "mme": 2000}.get(task_name, 100)
    assert (metrics["scored"], metrics["failed"], metrics["unanswered"]) == (count, 0, 0)


@pytest.mark.parametrize("suffix", [".parquet", ".tsv", ".xlsx"])
@pytest.mark.parametrize("task_name", [name for name, task in TASKS.items() if task.table_loader])
def test_a_perfect_answers_file_for_a_table_gets_the_best_score(task_name, suffix, tmp_path):
    has_choices = task_name in ("seed", "scienceqa", "mmbench")
    common = {"image": base64.b64encode(bytes(60)).decode(), "question": "Q?", "category": "color"}
    common |= {"A": "red", "B": "blue"} if has_choices else {}
    answers = "AB" if has_choices else ["Yes", "No"]
    rows = [{"index": index, "answer": answer, **common} for index, answer in enumerate(answers)]
    (tmp_path / f"gold{suffix}").write_bytes(encode_table(suffix, list(rows[0]), rows))
    metrics = score_perfect_answers(task_name, tmp_path / f"gold{suffix}", tmp_path)
    assert next(iter(metrics.values())) == (200 if task_name == "mme" else 100)


def score_perfect_answers(task_name, gold_path, tmp_path):
    rows = [{"id": item.id, "answer": item.gold[0]} for item in TASKS[task_name].load_items(gold_path)]
    (tmp_path / "answers.json").write_text(json.dumps(rows))
    return score_file(TASKS[task_name], tmp_path / "answers.json", gold_path, judge=lambda *_: (1, 1))


def test_mmbench_counts_a_question_only_if_every_rotation_is_right(tmp_path, photo):
    image = base64.b64encode(photo.read_bytes() + bytes(200_000)).decode()
    lines = [
        "index\tquestion\tA\tB\tC\tanswer\timage",
        f"1\tShape?\tring\tstar\tdot\tB\t{image}",
        "2\tRed?\tyes\tno\t\tA\t1",
    ]
    (tmp_path / "dev.tsv").write_text("\n".join(lines))
    task = TASKS["mmbench"]
    items = task.load_items(tmp_path / "dev.tsv")
    assert all(f"{item.gold[0]}. {'star' if item.group_id == '1' else 'yes'}" in item.question for item in items)
    assert len({item.images for item in items}) == 1
    scored_answers = [task.score_answer(item, item.gold[0] if item.group_id == "1" else "A") for item in items]
    assert task.aggregate(scored_answers) == {"accuracy": 50, "single_rotations": 80}


def test_generated_mmbench_rotations_follow_the_official_order(tmp_path):
    (tmp_path / "dev.csv").write_text("index,question,A,B,C,answer\n5,Q?,x,y,z,A")
    items = TASKS["mmbench"].load_items(tmp_path / "dev.csv")
    assert [(item.id, *item.gold) for item in items] == [("5", "A"), ("1000005", "B"), ("2000005", "C")]
    assert "A. z\nB. x\nC. y" in items[1].question


def test_a_missing_rotation_or_a_blank_prediction_is_not_right(tmp_path):
    (tmp_path / "dev.csv").write_text("index,question,A,B,answer\n1,Q?,x,y,A\n2,Q?,x,y,A")
    (tmp_path / "answers.csv").write_text("index,answer,prediction\n1,A,A\n2,A,A\n1000002,B")
    metrics = score_file(TASKS["mmbench"], tmp_path / "answers.csv", tmp_path / "dev.csv")
    assert (metrics["accuracy"], metrics["single_rotations"], metrics["failed"]) == (0, 50, 1)


def test_hugging_face_scienceqa_has_answer_indices_and_text_only_rows(tmp_path):
    row = {"image": None, "question": "Q?", "choices": ["1", "0"], "answer": 1, "hint": "Hint."}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "test.parquet")
    [item] = TASKS["scienceqa"].load_items(tmp_path / "test.parquet")
    assert (item.gold, item.is_text_only) == (("B",), True)
    assert item.question.startswith("Hint.\nQ?\nA. 1\nB. 0\n")


def test_an_answer_that_is_not_among_the_choices_is_refused(tmp_path):
    (tmp_path / "gold.csv").write_text("question,choices,answer\nQ?,x|y,1")
    with pytest.raises(InputError, match="line 2: the answer '1' is neither a choice nor its letter"):
        TASKS["custom"].load_items(tmp_path / "gold.csv")


@pytest.mark.parametrize(
    ("task_name", "fields", "gold", "result", "expected_score"),
    [
        ("gqa", {}, "no", {"value": False, "answer": "There is not."}, 1),
        ("gqa", {}, "2", {"value": 2.0, "answer": "There are two dogs."}, 1),
        ("gqa", {}, "left", {"value": "right", "answer": "left"}, 0),
        ("gqa", {}, "left", {"answer": "Left."}, 1),
        ("pope", {}, "yes", {"value": None, "answer": "I am unsure."}, 0),
        ("pope", {}, "yes", {"answer": ""}, 0),
        ("custom", {}, "none", {"value": None, "answer": "There is no banana."}, 1),
        ("custom", {}, "none", {"value": None, "answer": "I am not sure.", "abstained": True}, 0),
        ("docvqa", {}, "12.50", {"value": 12.5, "answer": "It is 12.50."}, 1),
        ("sroie", {"category": "total"}, "12.50", {"value": 12.6, "answer": "12.60"}, 0),
        ("seed", {"question": "Q?\nA. red\nB. a bus\nAnswer."}, "B", {"value": "a bus", "answer": "A bus."}, 1),
        ("seed", {"question": "Q?\nA. No\nB. Yes"}, "B", {"value": True, "answer": "Yes."}, 1),
        ("seed", {"question": "Q?\nA. x\nB. x"}, "B", {"value": "x", "answer": "B"}, 1),
        ("custom", {"question": "Color? (A) red (B) purple"}, "B", {"value": "purple", "answer": "It is purple."}, 1),
        ("custom", {"question": "Color? (A) red (B) purple"}, "B", {"value": "red", "answer": "B"}, 0),
        ("custom", {"choices": ("red", "blue")}, "blue", {"answer": "B"}, 1),
    ],
)
def test_a_result_is_scored_by_its_value(task_name, fields, gold, result, expected_score):
    item = replace(EvaluationItem("1", (), "Q?", (gold,)), **fields)
    assert TASKS[task_name].score_result(item, result).score == expected_score


def test_a_judge_grades_the_answer_and_not_the_value():
    item = EvaluationItem("1", (), "Q?", ("g",))
    scored = TASKS["mm-vet"].score_result(item, {"value": True, "answer": "Yes, in red."}, lambda *_: (1, 1))
    assert scored.answer == "Yes, in red."


def test_the_official_layouts_of_vqa_cp_seed_scienceqa_and_textvqa(tmp_path):
    answers = [{"answer": "2"}] * 10
    documents = {
        "cp_annotations": [
            {"question_id": 1, "image_id": 9, "coco_split": "val2014", "answers": answers, "answer_type": "n"}
        ],
        "cp_questions": [{"question_id": 1, "question": "Q?"}],
        "seed": {
            "questions": [
                {"question_id": "1", "question": "Q?", "answer": "B", "data_id": "9", "data_type": "image"}
                | {f"choice_{letter}": letter for letter in "abcd"}
            ]
        },
        "problems": {
            "1": {"split": "test", "hint": "", "question": "Q?", "choices": ["x", "y"], "answer": 1, "image": "i.png"}
        },
        "text": {"data": [{"question_id": 1, "image_id": "9", "question": "Q?", "answers": ["2"] * 10}]},
    }
    for name, document in documents.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
    expected = {
        ("vqa-cp", "cp_annotations"): ("val2014/COCO_val2014_000000000009.jpg", "2"),
        ("seed", "seed"): ("9", "B"),
        ("scienceqa", "problems"): ("1/i.png", "B"),
        ("textvqa", "text"): ("9.jpg", "2"),
    }
    for (task_name, name), (image, gold) in expected.items():
        [item] = TASKS[task_name].load_items(tmp_path / f"{name}.json")
        assert (item.id, item.images, item.question[:2], item.gold[0]) == ("1", (tmp_path / image,), "Q?", gold)


def test_a_judge_is_asked_once_and_a_reply_without_a_grade_is_a_failure():
    replies = FakeListChatModel(responses=["Of 2 claims, one holds.\nGrade: **3**", "Grade: 9"])
    judge = ModelJudge(LangChainBackend.from_model(replies), "fake")
    item = EvaluationItem("1", (), "Q {x}?", ("g",), metadata={"context": "c"})
    assert [TASKS["mmhal"].score_answer(item, "a", judge=judge).score for _ in range(2)] == [0.5, 0.5]
    assert "no grade in range" in TASKS["mmhal"].score_answer(item, "b", judge=judge).error


def test_a_failed_answer_is_counted_and_signalled(cli, tmp_path):
    (tmp_path / "gold.csv").write_text("id,question,answer\n1,Q,yes\n2,Q,no\n3,Q,no")
    (tmp_path / "a.jsonl").write_text('{"id": 1, "answer": "Yes."}\n{"id": 2, "error": "x"}\n{"id": 7, "answer": "no"}')
    result = cli("score", "gqa", tmp_path / "a.jsonl", "--gold", tmp_path / "gold.csv", "--json")
    assert (result.status, result.rows) == (
        1,
        [{"accuracy": 50, "scored": 2, "failed": 1, "not_in_gold": 1, "unanswered": 1}],
    )


@given(st.integers(1, 60), st.integers(0, 9), st.booleans())
def test_a_sample_is_seeded_keeps_groups_whole_and_extends_smaller_samples(limit, seed, paired):
    items = [
        EvaluationItem(str(n), (b"%d" % (n // 20),), "", (), group_id=str(n // 2) if paired else "") for n in range(60)
    ]
    sample = sample_items(items, limit, seed)
    assert len({item.id for item in sample}) == limit + (paired and limit % 2)
    assert sample == sample_items(items, None, seed)[: len(sample)]


def test_the_interval_matches_the_binomial_and_widens_for_clustered_items():
    scores = [n < 200 for n in range(400)]
    independent, clustered = (
        [EvaluationItem(str(n), (), "", (), group_id=str(n // size)) for n in range(400)] for size in (1, 4)
    )
    assert compute_confidence_interval(scores, independent) == pytest.approx([45.1, 54.9], abs=0.5)
    assert compute_confidence_interval(scores, clustered) == pytest.approx([40.2, 59.8], abs=1)


def test_calibration_error_is_the_mean_gap_over_bins():
    assert compute_calibration_error([0.95, 0.95, 0.5, 0.5], [1, 0, 1, 0]) == pytest.approx(0.225)
