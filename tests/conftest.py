import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from PIL import Image, ImageDraw

pytest_plugins = ["tests.command_line", "tests.annotations"]
os.environ["LANGGRAPH_STRICT_MSGPACK"] = "true"
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    os.environ["COUNTERLENS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    from tests.tiny_models import save_smolvlm

    return save_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def tiny_qwen3_vl(tmp_path_factory):
    from tests.tiny_models import save_qwen3_vl

    return save_qwen3_vl(tmp_path_factory.mktemp("qwen3-vl"))


@pytest.fixture(scope="session")
def real_model():
    return "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="session")
def photo(tmp_path_factory):
    """A red circle to the left of a blue square."""
    image = Image.new("RGB", (384, 256), "white")
    ImageDraw.Draw(image).ellipse((30, 60, 170, 200), fill="red")
    ImageDraw.Draw(image).rectangle((220, 65, 350, 195), fill="blue")
    path = tmp_path_factory.mktemp("photos") / "shapes.png"
    image.save(path)
    return path


@pytest.fixture(scope="session")
def data_directory():
    """The public data sets that docs/benchmarks.md lists."""
    default_directory = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("COUNTERLENS_TEST_DATA", default_directory))
    if not directory.is_dir():
        pytest.skip("set COUNTERLENS_TEST_DATA to the directory of the public data sets")
    return directory
