import os
from functools import cache

import pytest

from benchmarks.stock import StockBaseline
from counterlens.decoders.loading import load_engine
from tests.tiny_models import FAMILIES, GENERAL_FAMILIES, RECENT_FAMILIES

DEVICE = os.environ.get("COUNTERLENS_TEST_DEVICE", "cpu")


@pytest.fixture(scope="module", params=FAMILIES)
def model_directory(request, get_tiny_model):
    return get_tiny_model(request.param)


@pytest.fixture(scope="module")
def baseline(model_directory):
    return StockBaseline(model_directory)


@pytest.fixture
def engine(model_directory):
    """An engine for each model family, with empty caches."""
    return load_engine_with_empty_caches(model_directory)


@pytest.fixture
def smolvlm_engine(tiny_smolvlm):
    """An engine for behavior that does not depend on the model family."""
    return load_engine_with_empty_caches(tiny_smolvlm)


def load_engine_with_empty_caches(model_directory):
    engine = load_engine(model_directory, "exact", DEVICE, compiled=True)
    engine.clear_caches()
    return engine


@pytest.fixture(scope="session")
def get_tiny_model(tmp_path_factory):
    """A function that returns the directory of a family's tiny checkpoint, which is saved once."""
    save_functions = FAMILIES | RECENT_FAMILIES | GENERAL_FAMILIES
    return cache(lambda family: save_functions[family](tmp_path_factory.mktemp(family)))
