import pytest

from counterlens.training.run import build_vocabulary
from counterlens.training.sampler import BatchSampler


@pytest.fixture(scope="session")
def sampler():
    return BatchSampler([], build_vocabulary([]))
