"""Two transformers over one shared embedding: the first predicts functions, and the second their parameters.

The attribute names of the modules are the tensor names of the planner file, and cannot change within a format.
"""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field, field_validator
from torch import Tensor, nn

from counterlens.agents.planner.encoder import FEATURE_DIM, EncodedBatch, pad_sequences
from counterlens.agents.planner.operations import (
    END,
    FIND,
    MAX_OPERATIONS,
    OPERATIONS,
    Operation,
    Operations,
    OperationTable,
)
from counterlens.agents.planner.tokenization import MAX_SPAN_LENGTH, MAX_WORDS, NUM_SPAN_FORMS
from counterlens.programs.schema import CLOSED_ARGUMENTS

HEAD_DIM = 32
MASKED_LOGIT = -1e9


class PlannerConfig(BaseModel):
    """The architecture and vocabulary of a planner, as stored in its file's header."""

    model_config = ConfigDict(frozen=True)

    phrases: tuple[tuple[str, str], ...]  # (slot, parameter) pairs that cannot be copied from a question
    words: tuple[str, ...]  # the words of the training questions, in descending order of frequency
    operations: Operations = OPERATIONS  # the outputs of the function transformer
    width: int = Field(default=192, gt=0, le=1024, multiple_of=HEAD_DIM)
    shared_layers: int = Field(default=3, gt=0, le=12)
    decoder_layers: int = Field(default=2, gt=0, le=12)

    @field_validator("operations")
    @classmethod
    def _validate_operations(cls, operations: Operations) -> Operations:
        if operations[:1] != (END,) or FIND not in operations or len(set(operations)) < len(operations):
            raise ValueError("the table must start with End, include Find, and have no duplicates")
        return operations

    @property
    def queries(self) -> list[tuple[Operation, int, str]]:
        """The parameter transformer's queries: an operation, and a slot's index and name ("" if it has no slots)."""
        return [
            (operation, slot_index, slot)
            for operation in self.operations
            for slot_index, slot in enumerate(operation.slots or ("",))
        ]


class TranslationModel(nn.Module):
    """CoCT's translation language model (TLM), randomly initialized with the sizes in `config`."""

    def __init__(self, config: PlannerConfig) -> None:
        super().__init__()
        self.config = config
        self.operation_table = OperationTable(config.operations)
        self.shared = SharedEmbedding(config)
        self.functions = FunctionTransformer(config)
        self.arguments = ParameterTransformer(config)


class SharedEmbedding(nn.Module):
    """The trained encoder whose output both transformers attend to."""

    def __init__(self, config: PlannerConfig) -> None:
        super().__init__()
        self.project = nn.Linear(FEATURE_DIM, config.width)
        self.positions = create_embedding_table(MAX_WORDS + 1, config.width)
        self.domains = create_embedding_table(2, config.width)
        layer_options = _get_layer_options(config.width)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(**layer_options) for _ in range(config.shared_layers))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, features: EncodedBatch, *, is_program: bool = False) -> EncodedBatch:
        """Embed the frozen encoder's `features`. Training sets `is_program` for programs serialized as words."""
        length = features.vectors.shape[1]
        hidden_states = self.project(features.vectors) + self.positions[:length] + self.domains[int(is_program)]
        for layer in self.layers:
            hidden_states = layer(hidden_states, src_key_padding_mask=features.padding_mask)
        return EncodedBatch(self.norm(hidden_states), features.padding_mask)


class DecoderStack(nn.Module):
    """`num_layers` transformer decoder layers of size `width`, and a final layer norm."""

    def __init__(self, width: int, num_layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerDecoderLayer(**_get_layer_options(width)) for _ in range(num_layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, hidden_states: Tensor, source: EncodedBatch, padding_mask: Tensor | None = None) -> Tensor:
        """Decode `hidden_states` against `source`. Self-attention is causal unless `padding_mask` is given."""
        is_causal = padding_mask is None
        causal_mask = nn.Transformer.generate_square_subsequent_mask(hidden_states.shape[1]) if is_causal else None
        for layer in self.layers:
            hidden_states = layer(
                hidden_states,
                source.vectors,
                tgt_mask=causal_mask,
                tgt_key_padding_mask=padding_mask,
                memory_key_padding_mask=source.padding_mask,
                tgt_is_causal=is_causal,
            )
        return self.norm(hidden_states)


class FunctionTransformer(nn.Module):
    """Predicts a program's operations autoregressively, in postfix order."""

    def __init__(self, config: PlannerConfig) -> None:
        super().__init__()
        self.operations = create_embedding_table(len(config.operations), config.width)
        self.positions = create_embedding_table(MAX_OPERATIONS + 1, config.width)
        self.decoder = DecoderStack(config.width, config.decoder_layers)
        self.head = nn.Linear(config.width, len(config.operations))

    def forward(self, source: EncodedBatch, prefix_ids: Tensor) -> Tensor:
        """Return log-probabilities [batch, steps + 1, operations] of what follows each prefix of `prefix_ids`."""
        input_ids = nn.functional.pad(prefix_ids, (1, 0))
        inputs = nn.functional.embedding(input_ids, self.operations) + self.positions[: input_ids.shape[1]]
        return self.head(self.decoder(inputs, source)).float().log_softmax(-1)


class ParameterTransformer(nn.Module):
    """Fills every slot in one pass, with a phrase of the vocabulary or a span copied from the input."""

    phrase_mask: Tensor  # [queries, phrases]
    copy_mask: Tensor  # [queries]
    slot_mask: Tensor  # [queries]

    def __init__(self, config: PlannerConfig) -> None:
        super().__init__()
        width = config.width
        self._query_ids: dict[Operation, list[int]] = {operation: [] for operation in config.operations}
        for query_id, (operation, _, _) in enumerate(config.queries):
            self._query_ids[operation].append(query_id)
        self.queries = create_embedding_table(len(config.queries), width)
        self.from_start = create_embedding_table(MAX_OPERATIONS, width)
        self.from_end = create_embedding_table(MAX_OPERATIONS, width)
        self.decoder = DecoderStack(width, config.decoder_layers)
        self.phrases = nn.Linear(width, len(config.phrases))
        self.edges = nn.Linear(width, 2 * width)
        self.forms = nn.Linear(width, NUM_SPAN_FORMS)
        slots = [slot for _, _, slot in config.queries]
        masks = {
            "phrase_mask": [[slot == phrase_slot for phrase_slot, _ in config.phrases] for slot in slots],
            "copy_mask": [slot not in CLOSED_ARGUMENTS for slot in slots],
            "slot_mask": [bool(slot) for slot in slots],
        }
        for name, mask in masks.items():
            self.register_buffer(name, torch.tensor(mask), persistent=False)

    def forward(self, source: EncodedBatch, sequences: Sequence[Operations]) -> Tensor:
        """Return log-probabilities [slots of all `sequences`, phrases + copy indices]."""
        query_ids, step_indices = self._build_queries(sequences)
        padding_mask = query_ids < 0
        query_ids = query_ids.clamp(min=0)
        reversed_indices = step_indices.amax(1, keepdim=True) - step_indices
        inputs = (
            nn.functional.embedding(query_ids, self.queries)
            + nn.functional.embedding(step_indices, self.from_start)
            + nn.functional.embedding(reversed_indices, self.from_end)
        )
        hidden_states = self.decoder(inputs, source, padding_mask)
        phrase_logits = self.phrases(hidden_states).float().masked_fill(~self.phrase_mask[query_ids], MASKED_LOGIT)
        copy_logits = self._compute_copy_logits(hidden_states, source)
        copy_logits = copy_logits.masked_fill(~self.copy_mask[query_ids][..., None], MASKED_LOGIT)
        return torch.cat([phrase_logits, copy_logits], -1)[self.slot_mask[query_ids]].log_softmax(-1)

    def _build_queries(self, sequences: Sequence[Operations]) -> tuple[Tensor, Tensor]:
        """Return the query ids of `sequences`, padded with -1, and the index of each query's step."""
        query_rows = []
        step_rows = []
        for operations in sequences:
            step_queries = [self._query_ids[operation] for operation in operations or (END,)]
            query_rows.append([query_id for query_ids in step_queries for query_id in query_ids])
            step_rows.append([index for index, query_ids in enumerate(step_queries) for _ in query_ids])
        return pad_sequences(query_rows, -1), pad_sequences(step_rows, 0)

    def _compute_copy_logits(self, hidden_states: Tensor, source: EncodedBatch) -> Tensor:
        """A span's logit is the sum of the logits of its start, its end and its form."""
        keys = source.vectors[:, 1:].transpose(1, 2)
        padding_mask = source.padding_mask[:, None, 1:]
        start_logits, end_logits = (
            ((queries @ keys).float() * keys.shape[1] ** -0.5).masked_fill(padding_mask, MASKED_LOGIT)
            for queries in self.edges(hidden_states).chunk(2, -1)
        )
        end_logits = nn.functional.pad(end_logits, (0, MAX_SPAN_LENGTH), value=MASKED_LOGIT)
        # [batch, queries, start, length]
        span_logits = start_logits[..., None] + end_logits.unfold(-1, MAX_SPAN_LENGTH, 1)[:, :, :-1]
        return (span_logits[..., None] + self.forms(hidden_states).float()[:, :, None, None]).flatten(2)


def create_embedding_table(num_rows: int, width: int) -> nn.Parameter:
    """Return a randomly initialized [`num_rows`, `width`] parameter."""
    return nn.Parameter(0.3 * torch.randn(num_rows, width))


def _get_layer_options(width: int) -> dict[str, Any]:
    return {
        "d_model": width,
        "nhead": width // HEAD_DIM,
        "dim_feedforward": 2 * width,
        "dropout": 0.0,
        "batch_first": True,
        "norm_first": True,
    }
