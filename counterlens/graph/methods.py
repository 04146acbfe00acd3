"""A method is a preset of the one graph: which nodes run, which streams answer, and how they mix."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Method:
    """A preset of the graph: the `streams` that the answer is decoded from, and the name of their `combiner`."""

    streams: tuple[str, ...]
    combiner: str = ""
    uses_planner: bool = False  # and retrieves examples
    uses_glance: bool = False  # and runs the program on the image
    rationale_kind: str = "prose"
    example_strategy: str = "aligned"  # how they are chosen: by alignment, "none", or by `BaselineSelectors`
    sides: tuple[str, ...] = ("original", "counterfactual")
    omitted_fields: tuple[str, ...] = ()  # of each example: its "program" or its "knowledge"
    planner: str | None = None

    @property
    def allows_remote_model(self) -> bool:
        """Whether it runs without log-probabilities. `auto` then puts its evidence in the prompt."""
        return len(self.streams) == 1 or self.uses_glance

    @property
    def uses_rationale(self) -> bool:
        """Whether a stream is conditioned on a rationale."""
        return any("rationale" in stream for stream in self.streams)

    @property
    def uses_rationale_weight(self) -> bool:
        """Whether λ affects the answer."""
        return self.uses_rationale and bool(self.combiner)


_RED = Method(("image", "rationale"), "red")
_COT = Method(("image and rationale",))
_COCT = Method(("examples",), uses_planner=True)

METHODS = {
    "auto": replace(_RED, uses_planner=True, uses_glance=True),
    "full": replace(_RED, uses_planner=True),
    "red": _RED,
    "direct": Method(("image",)),
    "cot": _COT,
    "ccot": replace(_COT, rationale_kind="scene-graph"),
    "coct": _COCT,
    "vcd": Method(("image", "noisy image"), "vcd"),
    # The RED paper's other baselines, and its ablations.
    "ccot-red": replace(_RED, rationale_kind="scene-graph"),
    "vcd-icd": Method(("image", "noisy image and misleading instruction"), "vcd"),
    "rationale-only": Method(("rationale",)),
    "mixture": replace(_RED, combiner="mixture"),
    "reversed": replace(_RED, streams=("rationale", "image")),
    "red-vcd": Method(("image", "noisy image", "rationale"), "red-vcd"),
    # The CoCT paper's baselines, and its ablations.
    "autocot": replace(_COCT, example_strategy="clusters", sides=("original",), omitted_fields=("program",)),
    "active-prompting": replace(_COCT, example_strategy="uncertain", sides=("original",), omitted_fields=("program",)),
    "ddcot": replace(_COT, rationale_kind="sub-questions"),
    "coct-zero-shot": replace(_COCT, example_strategy="none"),
    "coct-random": replace(_COCT, example_strategy="random"),
    "coct-knowledge": replace(_COCT, example_strategy="knowledge"),
    "coct-originals": replace(_COCT, sides=("original",)),
    "coct-counterfactuals": replace(_COCT, sides=("counterfactual",)),
    "coct-no-tlm": replace(_COCT, planner="nearest"),
    "coct-no-reasoning": replace(_COCT, omitted_fields=("program",)),
    "coct-no-knowledge": replace(_COCT, omitted_fields=("knowledge",)),
}
