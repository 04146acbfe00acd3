import shutil
import sqlite3
from contextlib import nullcontext
from pathlib import Path

import pytest

from counterlens.errors import SetupError
from counterlens.programs.pairs import Example, Pair
from counterlens.programs.parser import parse_program
from counterlens.retrieval.selectors import AlignmentSelector
from counterlens.retrieval.store import DATABASE, PairStore

COUNT_PROGRAM = parse_program("Find(circle), Count()")


@pytest.fixture
def store_directory(tmp_path):
    """A copy of a store in format 1. Never regenerate the fixture: later releases must open these exact files."""
    return shutil.copytree(Path(__file__).with_name("store-format-1"), tmp_path / "störe")


def create_pair(original_image, counterfactual_image, split):
    sides = [
        Example(image=f"{image:064x}", question="How many?", program=COUNT_PROGRAM, answer="1")
        for image in (original_image, counterfactual_image)
    ]
    return Pair(original=sides[0], counterfactual=sides[1], split=split)


def test_format_1_store_loads_all_pairs_and_images(store_directory):
    store = PairStore(store_directory)
    assert len(store) == len(list(store)) == 4
    for pair in store:
        assert all(store.load_image(side.image).decode().size == (256, 256) for side in pair.sides.values())
    assert len(AlignmentSelector(store).select(COUNT_PROGRAM, 2)) == 2


def test_newer_format_version_is_rejected(store_directory):
    sqlite3.connect(store_directory / DATABASE).execute("PRAGMA user_version = 7").connection.close()
    with pytest.raises(SetupError, match=r"format 7.*upgrade"):
        PairStore(store_directory)


@pytest.mark.parametrize("depth", range(3))
def test_image_symlinks_are_rejected_on_read_and_write(store_directory, tmp_path, depth):
    store = PairStore(store_directory)
    image = store.load_image(store.get_pair_at(0).original.image)
    path = store.get_image_path(image.digest)
    link = [path, *path.parents][depth]
    link.symlink_to(link.rename(tmp_path / "outside"))
    for operation in (lambda: store.load_image(image.digest), lambda: store.add([], [image])):
        with pytest.raises(SetupError, match="no links"):
            operation()


@pytest.mark.parametrize("name", [DATABASE, "index.sqlite"])
def test_symlinked_database_is_not_modified(store_directory, tmp_path, name):
    external_path = shutil.copy(store_directory / DATABASE, tmp_path / "outside.sqlite")
    original_bytes = external_path.read_bytes()
    (store_directory / name).unlink(missing_ok=True)
    (store_directory / name).symlink_to(external_path)
    with pytest.raises(SetupError, match="not a pair store") if name == DATABASE else nullcontext():
        AlignmentSelector(PairStore(store_directory)).select(COUNT_PROGRAM, 1)
    assert external_path.read_bytes() == original_bytes


def test_modified_image_and_invalid_digest_are_rejected(store_directory, photo):
    store = PairStore(store_directory)
    first_digest, second_digest = (store.get_pair_at(index).original.image for index in (0, 3))
    shutil.copy(photo, store.get_image_path(second_digest))
    with pytest.raises(SetupError, match="damaged"):
        store.load_image(second_digest)
    with sqlite3.connect(store_directory / DATABASE) as database:
        database.execute("UPDATE pairs SET body = replace(body, ?, '../../photo.png')", [first_digest])
    with pytest.raises(SetupError, match="cannot be used"):
        store.get_pair_at(0)


def test_create_rejects_a_non_empty_directory(photo):
    with pytest.raises(SetupError, match="not a store"):
        PairStore(photo.parent, create=True)


def test_add_keeps_splits_disjoint_and_deduplicates_pairs(tmp_path):
    store = PairStore(tmp_path, create=True)
    test_pair = create_pair(1, 2, "test")
    conflicting_pair = create_pair(1, 4, "train")
    pairs = [test_pair, create_pair(2, 3, "train"), create_pair(4, 5, "train"), conflicting_pair, test_pair]
    assert store.add(pairs) == [conflicting_pair]
    assert [pair.split for pair in store] == ["test", "test", "train"]
