"""Statistics of a pair store, as in section 3.3 of the CoBRa paper."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from counterlens.programs.ontology import get_category
from counterlens.programs.pairs import Pair, classify_skill
from counterlens.programs.schema import get_entity_names, get_function_names

_TOP_ANSWER_COUNT = 10


def compute_statistics(pairs: Iterable[Pair]) -> dict[str, Any]:
    """Return the counts, means and histograms of `pairs` that `pairs info` prints, as JSON values."""
    histograms: dict[str, Counter[str]] = defaultdict(Counter)
    totals: Counter[str] = Counter()
    for pair in pairs:
        for name, labels in _get_labels(pair).items():
            histograms[name].update(labels)
        node_count, edge_count = pair.graph_size or (0, 0)
        totals.update(pairs=1, graphs=bool(pair.graph_size), nodes=node_count, edges=edge_count)
        totals.update(unpaired=not pair.counterfactual, model_labelled=pair.model_labelled)

    statistics: dict[str, Any] = {name: int(totals[name]) for name in ("pairs", "unpaired", "model_labelled")}
    for name in ("images", "edited_images", "function_sequences"):
        statistics[name] = len(histograms[name])
    statistics["mean_functions"] = _compute_mean(histograms["functions"].total(), totals["pairs"])
    statistics["mean_nodes"] = _compute_mean(totals["nodes"], totals["graphs"])
    statistics["mean_edges"] = _compute_mean(totals["edges"], totals["graphs"])
    for name in ("splits", "sources", "skills", "edit_rules", "functions", "topics"):
        statistics[name] = dict(histograms[name].most_common())
    for name in ("original_answers", "counterfactual_answers"):
        statistics[name] = dict(histograms[name].most_common(_TOP_ANSWER_COUNT))
    return statistics


def _get_labels(pair: Pair) -> dict[str, list[str]]:
    """Return the labels that `pair` adds to each histogram."""
    program = pair.original.program
    counterfactuals = [pair.counterfactual] if pair.counterfactual else []
    return {
        "images": [pair.original.image],
        "edited_images": [example.image for example in counterfactuals],
        "function_sequences": [" ".join(get_function_names(program))],
        "splits": [pair.split],
        "sources": [pair.source.partition("/")[0]],
        "skills": [classify_skill(program)],
        "edit_rules": [edit.partition("(")[0] for edit in pair.edits],
        "functions": list(get_function_names(program)),
        "topics": [get_category(name) or "other" for name in get_entity_names(program)[:1]],
        "original_answers": [pair.original.answer],
        "counterfactual_answers": [example.answer for example in counterfactuals],
    }


def _compute_mean(total: int, count: int) -> float | None:
    return round(total / count, 1) if count else None
