"""Builds the graph: prepare → plan → glance → retrieve → execute → rationalise ⇄ check → review → answer."""

import asyncio
import time
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from langchain_core.runnables import RunnableLambda
from langgraph.graph import END, START, StateGraph
from langgraph.types import Checkpointer

from counterlens.graph.compiled import GPU_MAX_CONCURRENCY, CounterlensGraph
from counterlens.graph.context import GraphContext
from counterlens.graph.conversation import run_with_history_truncation
from counterlens.graph.edges import Edges
from counterlens.graph.events import raise_if_cancelled
from counterlens.graph.migration import migrate_state
from counterlens.graph.nodes import Nodes
from counterlens.graph.settings import Settings
from counterlens.graph.state import Question, Result, State, Update
from counterlens.runtime.executors import ProcessLocalExecutor

# Nodes mostly wait for the scheduler, and asyncio's small default executor would keep its batches small.
_node_executor = ProcessLocalExecutor(GPU_MAX_CONCURRENCY, "counterlens-node")


def build_graph(
    settings: Settings | None = None, checkpointer: Checkpointer = None, *, context: GraphContext | None = None
) -> CounterlensGraph:
    """Return a compiled LangGraph from a question to its result. Models load at the first question.

    Args:
        settings: The settings. By default those of `context`, or `Settings()`.
        checkpointer: A LangGraph checkpointer, which makes threads, review and `redo` available.
        context: Supplies components in place of the default ones. The graph's `context.close()` releases them.
    """
    if context is None:
        context = GraphContext(settings)
    elif settings is not None:
        context = context.with_settings(settings)
    nodes = Nodes(context)
    edges = Edges(context)
    builder = StateGraph(State, input_schema=Question, output_schema=Result)

    for node in (
        nodes.prepare,
        nodes.plan,
        nodes.glance,
        nodes.retrieve,
        nodes.execute,
        nodes.rationalise,
        nodes.check,
        nodes.review,
        nodes.answer,
    ):
        builder.add_node(node.__name__, _create_timed_node(node))

    builder.add_edge(START, "prepare")
    builder.add_conditional_edges("prepare", edges.route_after_prepare)
    builder.add_conditional_edges("plan", edges.route_after_plan)
    builder.add_conditional_edges("glance", edges.route_after_glance)
    builder.add_conditional_edges("retrieve", edges.route_after_retrieve)
    builder.add_conditional_edges("execute", edges.route_after_execute)
    builder.add_edge("rationalise", "check")
    builder.add_conditional_edges("check", edges.route_after_check)
    builder.add_conditional_edges("review", edges.route_after_review)
    builder.add_edge("answer", END)

    return CounterlensGraph.from_compiled(builder.compile(checkpointer, name="counterlens"), context)


def _create_timed_node(node: Callable[[State], Update]) -> RunnableLambda:
    """Wrap `node` so that it adds its duration to the state's `seconds`."""
    name = node.__name__

    def run_node(state: State) -> Update:
        raise_if_cancelled()
        start_time = time.perf_counter()
        migration: Any = {} if name == "prepare" else migrate_state(state)
        update = migration | run_with_history_truncation(node, state | migration)
        seconds = {} if name == "prepare" else dict(state["seconds"])
        seconds[name] = round(seconds.get(name, 0) + time.perf_counter() - start_time, 4)
        return update | {"seconds": seconds}

    async def run_node_async(state: State) -> Update:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_node_executor, copy_context().run, run_node, state)

    return RunnableLambda(run_node, run_node_async, name=name)
