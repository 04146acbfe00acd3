"""Fills a JSON Schema from images, with one question through the graph for each field.

The logic does no I/O. A procedure yields lists of graph inputs and receives their results, so that one implementation
serves synchronous and asynchronous callers, and independent questions run as one batch.
"""

import dataclasses
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from pydantic_core import from_json

from counterlens.batch.extraction.parsing import is_ambiguous_date, parse_field_text, split_list
from counterlens.batch.extraction.schema import Field, FieldType, JsonSchema, parse_schema
from counterlens.datasets.values import DateOrder, format_value
from counterlens.errors import InputError

type Procedure[Result] = Generator[list[dict[str, Any]], list[dict[str, Any]], Result]

MAX_LIST_LENGTH = 30  # for an array without maxItems
JSON_ANSWER_TOKENS = 512
AMBIGUOUS_DATE_PROBABILITY = 0.5
AMBIGUOUS_DATE_NOTE = "the day and the month could be swapped; the day was read first"

_PROSE_REQUEST = re.compile(
    r"^(describe|explain|summari[sz]e|transcribe|why|write)\b|\b(caption|summary|sentences?)\b", re.I
)
_ABSENT_TEXT = re.compile(
    r"(n/a|none|null|unknown|unanswerable|not (available|applicable|shown|visible|mentioned|provided|specified))\.?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class FieldResult:
    """The value of a field, with what supports it.

    Attributes:
        value: A JSON value. None if the image does not show the field.
        confidence: The probability that `value` is right. For an object or a list, the least among its parts.
        text: The answer that `value` was parsed from.
        fields: An object's results, by property.
        cut_off: An answer reached its token limit.
    """

    value: Any
    confidence: float | None
    question: str = ""
    text: str = ""
    rationale: str = ""
    evidence: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    tool_errors: dict[str, str] = dataclasses.field(default_factory=dict)
    fields: dict[str, FieldResult] = dataclasses.field(default_factory=dict)
    prompt_tokens: int = 0
    answer_tokens: int = 0
    cut_off: bool = False


def extract_fields(
    graph: Runnable,
    schema: JsonSchema,
    images: Sequence[Any],
    *,
    instruction: str = "",
    history: Sequence[Any] | None = None,
    options: dict[str, Any] | None = None,
    config: RunnableConfig | None = None,
    allow_missing: bool = True,
) -> FieldResult:
    """Return the value of `schema` for `images`.

    Args:
        graph: A graph from `build_graph`, without a checkpointer.
        schema: A JSON Schema. The `description` of a property is its question, or names what to ask for.
        images: The images, in any form that `graph` takes.
        instruction: The user's request. It is context for every field, and the question of one named "answer".
        history: The graph's input of that name.
        options: The graph's input of that name.
        config: Passed to each call of `graph`.
        allow_missing: A field that `images` do not show is None. If false, the value is valid under `schema`.
    """
    extractor = FieldExtractor(schema, _create_request(images, instruction, history, options), allow_missing)
    return run_procedure(graph, extractor.extract(parse_schema(schema, instruction)), config)


async def aextract_fields(
    graph: Runnable,
    schema: JsonSchema,
    images: Sequence[Any],
    *,
    instruction: str = "",
    history: Sequence[Any] | None = None,
    options: dict[str, Any] | None = None,
    config: RunnableConfig | None = None,
    allow_missing: bool = True,
) -> FieldResult:
    """The asynchronous form of `extract_fields`, with the same parameters."""
    extractor = FieldExtractor(schema, _create_request(images, instruction, history, options), allow_missing)
    procedure = extractor.extract(parse_schema(schema, instruction))
    try:
        requests = next(procedure)
        while True:
            requests = procedure.send(await graph.abatch(requests, config))
    except StopIteration as stop:
        return stop.value


def run_procedure(
    graph: Runnable, procedure: Procedure[FieldResult], config: RunnableConfig | None = None
) -> FieldResult:
    """Answer the requests of `procedure` with `graph` under `config`, and return its result."""
    try:
        requests = next(procedure)
        while True:
            requests = procedure.send(graph.batch(requests, config))
    except StopIteration as stop:
        return stop.value


@dataclass(frozen=True)
class FieldExtractor:
    """Creates the procedures for the fields of `root_schema`.

    Attributes:
        base_request: The graph input to which each question is added.
        allow_missing: As in `extract_fields`.
        date_order: How to read a date such as 01/02/2024. None reads the day first, and halves the confidence.
    """

    root_schema: JsonSchema
    base_request: dict[str, Any]
    allow_missing: bool = True
    date_order: DateOrder | None = None

    def extract(self, field: Field, subject: str = "") -> Procedure[FieldResult]:
        """Return the procedure for `field`. `subject` names the list item that the field belongs to."""
        question = f'{field.question.rstrip("?.")} for "{subject}"?' if subject else field.question
        if field.type is FieldType.OBJECT:
            return (yield from self._extract_object(field, subject))
        if field.type is FieldType.JSON:
            return (yield from self._generate_json(question, field.name, field.schema))
        if len(field.choices) == 1:
            [constant] = field.choices.values()
            return FieldResult(constant, 1.0, question)
        if field.type is FieldType.ARRAY:
            result = yield from self._extract_array(field, question)
        else:
            result = yield from self._extract_scalar(field, question)
        if self.allow_missing or _is_complete(field, result.value):
            return result
        fallback = yield from self._generate_json(question, field.name, field.schema)
        return replace(_merge_results(fallback.value, question, [result, fallback]), text=fallback.text)

    def _ask(self, question: str, choices: Sequence[str] = (), **options: Any) -> Procedure[FieldResult]:
        request: dict[str, Any] = self.base_request | {"question": question}
        request["options"] = options | self.base_request.get("options", {})
        if choices:
            request["choices"] = list(choices)
        [result] = yield [request]
        value = None if result.get("abstained") else result.get("value", result["answer"])
        return FieldResult(
            value=value,
            confidence=result["confidence"],
            question=question,
            text=result["answer"],
            rationale=result.get("rationale") or "",
            evidence=result.get("evidence") or [],
            notes=result.get("notes") or [],
            tool_errors=result.get("tool_errors") or {},
            prompt_tokens=result.get("prompt_tokens") or 0,
            answer_tokens=result.get("answer_tokens") or 0,
            cut_off=bool(result.get("cut_off")),
        )

    def _extract_scalar(self, field: Field, question: str) -> Procedure[FieldResult]:
        is_prose = field.type is FieldType.STRING and _PROSE_REQUEST.search(question)
        result = yield from self._ask(question, list(field.choices), brief=not is_prose)
        parsed = self._parse_result(
            field, replace(result, value=result.text) if is_prose and result.value is not None else result
        )
        if field.type is FieldType.BOOLEAN and parsed.value is None and result.value is not None:
            parsed = self._parse_result(field, (yield from self._ask(question, ["yes", "no"], brief=True)))
        return parsed

    def _parse_result(self, field: Field, result: FieldResult) -> FieldResult:
        text = format_value(result.value, result.text).strip()
        if not text or (not field.choices and _ABSENT_TEXT.fullmatch(text)):
            return replace(result, value=None)
        try:
            result = replace(result, value=parse_field_text(field, text, self.date_order), text=text)
        except InputError as error:
            return replace(result, value=None, confidence=0.0, notes=[*result.notes, f"the answer {error}"])
        if field.is_date and not self.date_order and is_ambiguous_date(text):
            confidence = result.confidence and result.confidence * AMBIGUOUS_DATE_PROBABILITY
            return replace(result, confidence=confidence, notes=[*result.notes, AMBIGUOUS_DATE_NOTE])
        return result

    def _extract_object(
        self, field: Field, subject: str, precomputed_results: dict[str, FieldResult] | None = None
    ) -> Procedure[FieldResult]:
        """`precomputed_results` holds the results of the properties that need no question."""
        results = dict(precomputed_results or {})
        pending = [child for child in field.children if child.name not in results]
        answers = yield from _gather([self.extract(child, subject) for child in pending])
        results |= zip((child.name for child in pending), answers, strict=True)
        results = {child.name: results[child.name] for child in field.children}
        value: dict[str, Any] | None = {
            child.name: results[child.name].value
            for child in field.children
            if self.allow_missing or child.is_nullable or results[child.name].value is not None
        }
        if field.is_nullable and all(result.value is None for result in results.values()):
            value = None
        return replace(_merge_results(value, field.question, list(results.values())), fields=results)

    def _extract_array(self, field: Field, question: str) -> Procedure[FieldResult]:
        """List the items by name, and then ask for the other properties of each."""
        [item] = field.children
        name_field = next((child for child in item.children if child.type is FieldType.STRING), None)
        if item.type in (FieldType.ARRAY, FieldType.JSON) or (item.type is FieldType.OBJECT and not name_field):
            return (yield from self._generate_json(question, field.name, field.schema))
        listing = yield from self._list_items(field, question)
        names = [
            self._parse_result(name_field or item, FieldResult(text, listing.confidence)) for text in listing.value
        ]
        results = [name for name in names if name.value is not None]
        if name_field:
            results = yield from _gather(
                [self._extract_object(item, name.value, {name_field.name: name}) for name in results]
            )
        dropped_names = [name for name in names if name.value is None]
        return _merge_results([result.value for result in results], question, [listing, *results, *dropped_names])

    def _list_items(self, field: Field, question: str) -> Procedure[FieldResult]:
        """Ask for a list in plain text. Under a JSON grammar, a small model closes the array at once."""
        choices = field.children[0].choices
        source = f" from these: {', '.join(choices)}" if choices else ""
        listing = yield from self._ask(f"{question} Give a comma-separated list{source}, or none.", brief=False)
        texts = [] if listing.value is None else split_list(listing.text)
        notes = listing.notes
        if listing.cut_off:
            texts = texts[:-1]
        if listing.cut_off or choices or field.schema.get("uniqueItems"):  # a small model repeats until its limit
            texts = list(dict.fromkeys(map(str.casefold, texts) if choices else texts))
        max_length = field.schema.get("maxItems", MAX_LIST_LENGTH)
        if len(texts) > max_length:
            notes = [*notes, f"only the first {max_length} of {len(texts)} items were kept"]
        return replace(listing, value=texts[:max_length], notes=notes, cut_off=False)

    def _generate_json(self, question: str, name: str, schema: JsonSchema) -> Procedure[FieldResult]:
        """Decode a value under `schema`. It is wrapped in an object, because hosted models accept nothing else."""
        key = name or "answer"
        definitions: JsonSchema = {
            keyword: self.root_schema[keyword] for keyword in ("$defs", "definitions") if keyword in self.root_schema
        }
        wrapper = {"type": "object", "properties": {key: schema}, "required": [key], **definitions}
        wrapper = _relocate_root_references(wrapper, self.root_schema)
        result = yield from self._ask(question, json_schema=wrapper, brief=False, answer_tokens=JSON_ANSWER_TOKENS)
        try:
            return replace(result, value=from_json(result.text, allow_partial=True)[key])
        except ValueError, KeyError, TypeError:
            return replace(result, value=None, confidence=0.0, notes=[*result.notes, "the answer is not complete JSON"])


def _create_request(
    images: Sequence[Any], instruction: str, history: Sequence[Any] | None, options: dict[str, Any] | None
) -> dict[str, Any]:
    context_turns = [{"role": "system", "text": instruction}] if instruction.strip() else []
    shared_options = {name: value for name, value in (options or {}).items() if name not in ("json_schema", "brief")}
    return {"images": list(images), "history": [*context_turns, *(history or [])] or None, "options": shared_options}


def _relocate_root_references(wrapper: JsonSchema, root_schema: JsonSchema) -> JsonSchema:
    """Keep each `$ref` in `wrapper` pointing into `root_schema`, which `wrapper` replaces as the root."""
    relocated_references = []

    def relocate(node: Any) -> Any:
        if isinstance(node, list):
            return [relocate(child) for child in node]
        if not isinstance(node, dict):
            return node
        children = {key: relocate(child) for key, child in node.items()}
        reference = node.get("$ref")
        if isinstance(reference, str) and not reference.startswith(("#/$defs/", "#/definitions/")):
            relocated_references.append(reference)
            children["$ref"] = f"#/$defs/__root__{reference[1:]}"
        return children

    relocated = relocate(wrapper)
    if relocated_references:
        relocated["$defs"] = relocated.get("$defs", {}) | {"__root__": relocate(root_schema)}
    return relocated


def _is_complete(field: Field, value: Any) -> bool:
    """Return whether `value` may stand for `field` in a document that must be valid."""
    if value is None:
        return field.is_nullable or not field.is_required
    if field.type is FieldType.ARRAY:
        return len(value) >= field.schema.get("minItems", 0)
    return not (field.type is FieldType.STRING and "format" in field.schema)  # only the grammar checks a format


def _merge_results(value: Any, question: str, parts: Sequence[FieldResult]) -> FieldResult:
    return FieldResult(
        value=value,
        confidence=min((part.confidence for part in parts if part.confidence is not None), default=None),
        question=question,
        rationale="\n".join(dict.fromkeys(part.rationale for part in parts if part.rationale)),
        evidence=[entry for part in parts for entry in part.evidence],
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        tool_errors={tool: error for part in parts for tool, error in part.tool_errors.items()},
        prompt_tokens=sum(part.prompt_tokens for part in parts),
        answer_tokens=sum(part.answer_tokens for part in parts),
        cut_off=any(part.cut_off for part in parts),
    )


def _gather(procedures: Sequence[Procedure[FieldResult]]) -> Procedure[list[FieldResult]]:
    """Run `procedures` in lockstep, with the requests of each round in one list."""
    results: dict[int, FieldResult] = {}
    responses: dict[int, Any] = dict.fromkeys(range(len(procedures)))
    while True:
        pending = {}
        for index, response in responses.items():
            try:
                pending[index] = procedures[index].send(response)
            except StopIteration as stop:
                results[index] = stop.value
        if not pending:
            return [results[index] for index in range(len(procedures))]
        answers = iter((yield [request for requests in pending.values() for request in requests]))
        responses = {index: list(islice(answers, len(requests))) for index, requests in pending.items()}
