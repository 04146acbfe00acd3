"""The reverse model, from a program to a question. Only the auto-encoding and back-translation losses use it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from counterlens.agents.planner.encoder import EncodedBatch, pad_sequences
from counterlens.agents.planner.network import DecoderStack, PlannerConfig, create_embedding_table
from counterlens.agents.planner.tokenization import MAX_WORDS, Words

_END_ID = 0
_UNKNOWN_ID = 1
_MAX_GENERATED_WORDS = 20
_LOGIT_SCALE = 0.25  # keeps the initial logits small


class QuestionDecoder(nn.Module):
    """An autoregressive decoder over `config.words`.

    Its input and output embeddings are a projection of the frozen `word_vectors`, so rare words need no training.
    """

    word_vectors: Tensor

    def __init__(self, config: PlannerConfig, word_vectors: Tensor) -> None:
        super().__init__()
        self._words = ("", "something", *config.words)
        self._word_ids = {word: word_id for word_id, word in enumerate(self._words)}
        self.register_buffer("word_vectors", word_vectors, persistent=False)
        self.special_embeddings = create_embedding_table(2, config.width)
        self.projection = nn.Linear(word_vectors.shape[1], config.width)
        self.position_embeddings = create_embedding_table(MAX_WORDS + 1, config.width)
        self.decoder = DecoderStack(config.width, 1)

    def compute_loss(self, source: EncodedBatch, questions: Sequence[Words]) -> Tensor:
        """Return the mean cross-entropy per word of `questions` given `source`, times the number of questions."""
        rows = [[*(self._word_ids.get(word, _UNKNOWN_ID) for word in words), _END_ID] for words in questions]
        targets = pad_sequences(rows, -1)
        embeddings = self._compute_embeddings()
        logits = self._compute_hidden_states(source, targets[:, :-1].clamp(min=0), embeddings) @ embeddings.T
        loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=-1)
        return loss * len(questions)

    @torch.no_grad()
    def generate(self, source: EncodedBatch) -> list[Words]:
        """Greedily decode a non-empty question for each row of `source`."""
        embeddings = self._compute_embeddings()
        output_ids = torch.zeros(len(source.vectors), 0, dtype=torch.long)
        while output_ids.shape[1] < _MAX_GENERATED_WORDS and not (output_ids == _END_ID).any(1).all():
            logits = self._compute_hidden_states(source, output_ids, embeddings)[:, -1] @ embeddings.T
            output_ids = torch.cat([output_ids, logits.argmax(-1, keepdim=True)], 1)
        return [self._decode_ids(row) for row in output_ids.tolist()]

    def _decode_ids(self, word_ids: list[int]) -> Words:
        if _END_ID in word_ids:
            word_ids = word_ids[: word_ids.index(_END_ID)]
        return tuple(self._words[word_id] for word_id in word_ids or [_UNKNOWN_ID])

    def _compute_embeddings(self) -> Tensor:
        return torch.cat([self.special_embeddings, self.projection(self.word_vectors)])

    def _compute_hidden_states(self, source: EncodedBatch, prefix_ids: Tensor, embeddings: Tensor) -> Tensor:
        input_ids = nn.functional.pad(prefix_ids, (1, 0))
        inputs = nn.functional.embedding(input_ids, embeddings) + self.position_embeddings[: input_ids.shape[1]]
        return self.decoder(inputs, source) * _LOGIT_SCALE
