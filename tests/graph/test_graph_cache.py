import shutil
import weakref

from langchain_core.language_models import FakeListChatModel

from counterlens import GraphContext, Settings
from counterlens.decoders.types import CompletionOutput
from counterlens.graph.graph_cache import GraphCache


class NamedModel:
    def __init__(self, name):
        self.name = name

    def generate(self, prompt, sampling_params, on_token=None):
        return CompletionOutput(self.name, 1, False)


def test_least_recently_used_model_is_freed_and_loads_again():
    live_models = weakref.WeakSet()

    def create_model(_, name):
        model = NamedModel(name)
        live_models.add(model)
        return model

    context = GraphContext(model=NamedModel("unused"), wrap_model=create_model)
    graph_cache = GraphCache(Settings(method="direct", model="a"), context=context)
    for name, expected_names in [("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "b"), ("c", "bc")]:
        assert graph_cache.get_graph(model=name).invoke({"question": "Name?"})["answer"] == name
        assert {model.name for model in live_models} == set(expected_names)


def test_equal_settings_share_a_graph():
    graph_cache = GraphCache(Settings(method="direct"))
    assert graph_cache.get_graph(method="direct") is graph_cache.get_graph()
    assert graph_cache.get_graph(method="red", shots=1) is graph_cache.get_graph(shots=1, method="red")


def test_evicted_local_model_is_freed(tiny_smolvlm, tmp_path):
    graph_cache = GraphCache(Settings(method="direct", answer_tokens=1, precision="exact"))
    engine_references = []
    for name in "abc":
        graph = graph_cache.get_graph(model=str(shutil.copytree(tiny_smolvlm, tmp_path / name)))
        graph.invoke({"question": "Name?"})
        engine_references.append(weakref.ref(graph.context.get_model().engine))
    assert [reference() is not None for reference in engine_references] == [False, True, True]


def test_warm_up_calls_no_remote_writer():
    writer = FakeListChatModel(responses=["first", "second"])
    settings = Settings(method="cot", rationale_model=writer)
    GraphCache(settings, context=GraphContext(model=NamedModel("local"))).warm_up()
    assert writer.invoke("Hello").text == "first"
