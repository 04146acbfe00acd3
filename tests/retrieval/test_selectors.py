import random
import sys

import numpy as np
import pytest
from Bio.Align import PairwiseAligner
from hypothesis import given
from hypothesis import strategies as st

from counterlens.programs.ontology import get_hypernym_path
from counterlens.programs.pairs import Example, Pair
from counterlens.programs.parser import parse_program
from counterlens.programs.schema import SIGNATURES, get_entity_names, get_function_names
from counterlens.retrieval.alignment import needleman_wunsch
from counterlens.retrieval.embeddings import EMBEDDING_MODEL, embed_texts
from counterlens.retrieval.index import INDEX_FILENAME, TextIndex
from counterlens.retrieval.selectors import AlignmentSelector
from counterlens.retrieval.store import PairStore
from counterlens.synthesis.starter import load_starter_store

REFERENCE_ALIGNER = PairwiseAligner(mode="global", match_score=1, mismatch_score=-1, gap_score=-1)
SEQUENCE_STRATEGY = st.lists(st.sampled_from(list(SIGNATURES)[:6]), min_size=1, max_size=9)


def create_store(directory, *programs):
    store = PairStore(directory, create=True)
    examples = [
        Example(image=f"{index:064x}", question=text, program=parse_program(text), answer="x")
        for index, text in enumerate(programs)
    ]
    store.add(Pair(original=example) for example in examples)
    return store


def select_questions(store, program, count, test_images=()):
    return [
        pair.original.question
        for pair, _ in AlignmentSelector(store).select(parse_program(program), count, test_images)
    ]


@given(SEQUENCE_STRATEGY, SEQUENCE_STRATEGY)
def test_alignment_score_matches_biopython(first, second):
    assert needleman_wunsch(first, second) == REFERENCE_ALIGNER.score(first, second)


def test_embeddings_equal_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    texts = ["color", "to the left of wearing name", ""]
    np.testing.assert_allclose(
        embed_texts(texts), SentenceTransformer(EMBEDDING_MODEL, device="cpu").encode(texts), atol=1e-5
    )


def test_selected_scores_match_brute_force():
    store = load_starter_store()
    pairs = list(store)
    selector = AlignmentSelector(store)
    training_sequences = [list(get_function_names(pair.original.program)) for pair in pairs if pair.split == "train"]
    for pair in random.Random(0).sample(pairs, 15):
        program = pair.original.program
        expected_scores = sorted(
            (REFERENCE_ALIGNER.score(list(get_function_names(program)), sequence) for sequence in training_sequences),
            reverse=True,
        )
        selected = selector.select(program, 30)
        assert [score for _, score in selected] == expected_scores[:30]
        assert len({pair.id for pair, _ in selected}) == 30


def test_ties_prefer_similar_parameters_and_different_entities(tmp_path):
    programs = [
        f"Find({name}), Query({attribute})"
        for attribute in ("material", "color")
        for name in ("sofa", "car", "cars", "hat")
    ]
    selected = select_questions(create_store(tmp_path, *programs), "Find(couch), Query(color)", 2)
    assert all(text.endswith("Query(color)") for text in selected)
    assert {get_hypernym_path(get_entity_names(parse_program(text))[0])[0] for text in selected} == {"car", "hat"}


def test_alignment_score_takes_precedence_over_entity_diversity(tmp_path):
    store = create_store(tmp_path, "Find(cat), Count()", "Find(dog), Query(color)")
    assert select_questions(store, "Find(dog), Query(size)", 5) == ["Find(dog), Query(color)", "Find(cat), Count()"]


def test_select_excludes_test_images(tmp_path):
    store = create_store(tmp_path, "Find(cat), Count()", "Find(dog), Exist()")
    assert select_questions(store, "Find(hat), Count()", 2, [f"{0:064x}"]) == ["Find(dog), Exist()"]


def test_empty_store_returns_no_examples(tmp_path):
    assert select_questions(create_store(tmp_path), "Find(hat), Count()", 2) == []


@pytest.mark.parametrize("corrupt_content", [b"", b"junk" * 999])
def test_corrupt_embedding_cache_is_rebuilt(tmp_path, corrupt_content):
    store = create_store(tmp_path, "Find(cat), Query(size)", "Find(dog), Query(color)")
    (tmp_path / INDEX_FILENAME).write_bytes(corrupt_content)
    assert select_questions(store, "Find(hat), Query(colour)", 1) == ["Find(dog), Query(color)"]
    assert (tmp_path / INDEX_FILENAME).read_bytes().startswith(b"SQLite")


@pytest.mark.parametrize("texts", [[], ["color", "material", "wearing name", "to the left of"]])
def test_search_on_macos_equals_faiss_without_importing_it(tmp_path, monkeypatch, texts):
    expected = TextIndex(tmp_path, texts).search("colour", 9)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setitem(sys.modules, "faiss", None)
    hits = TextIndex(tmp_path, texts).search("colour", 9)
    assert [index for index, _ in hits] == [index for index, _ in expected]
    assert dict(hits) == pytest.approx(dict(expected), abs=1e-5)
