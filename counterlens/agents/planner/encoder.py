"""The frozen text encoder that replaces the paper's LXMERT. It outputs one vector per word."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from counterlens.agents.planner.tokenization import Words
from counterlens.retrieval.embeddings import EMBEDDING_DIM, load_sentence_transformer
from counterlens.runtime.lazy import LazyModel

NUM_LAYERS = 3  # the lower half: the planner needs contextual word vectors, not a sentence embedding
FEATURE_DIM = 2 * EMBEDDING_DIM
_MAX_TOKENS_PER_WORD = 6


class EncodedBatch(NamedTuple):
    """Padded vector sequences. Position 0 represents the whole text, and its words follow."""

    vectors: Tensor  # [batch, positions, width]
    padding_mask: Tensor  # [batch, positions], True at padding

    def select_rows(self, rows: Tensor | list[int]) -> EncodedBatch:
        """Return the sub-batch at the indices `rows`."""
        return EncodedBatch(self.vectors[rows], self.padding_mask[rows])


class WordEncoder:
    """The lower `NUM_LAYERS` layers of the embedding model. Call it on the compute thread."""

    def __init__(self) -> None:
        from counterlens.decoders.kernels.cpu import apply_encoder_kernels  # imports transformers, which takes seconds

        sentence_transformer = load_sentence_transformer()
        self._tokenizer = sentence_transformer.tokenizer
        self._model = sentence_transformer.transformers_model.eval().requires_grad_(False)
        del self._model.encoder.layer[NUM_LAYERS:]
        self._model.pooler = None
        apply_encoder_kernels(self._model)
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self._get_token_ids = lru_cache(maxsize=65536)(self._tokenize_word)

    @torch.no_grad()
    def __call__(self, texts: Sequence[Words]) -> EncodedBatch:
        """Encode `texts`. A word's vector is the mean of its tokens' contextual and static embeddings."""
        rows = [self._tokenize_text(words) for words in texts]
        input_ids = pad_sequences([token_ids for token_ids, _ in rows], self.vocabulary["[PAD]"])
        word_positions = pad_sequences([positions for _, positions in rows], -1)
        position_count = 1 + max(map(len, texts))
        with torch.autocast("cpu", enabled=False):
            # BertModel.forward adds mask construction and output capture, which are slow beside three small layers.
            attention_mask = (word_positions >= 0)[:, None, None]
            contextual = self._model.encoder(self._model.embeddings(input_ids), attention_mask).last_hidden_state
            static = nn.functional.layer_norm(self._model.get_input_embeddings()(input_ids), (EMBEDDING_DIM,))
            # [batch, positions, tokens]
            membership = (word_positions[:, None, :] == torch.arange(position_count)[None, :, None]).float()
            token_counts = membership.sum(-1, keepdim=True)
            vectors = (membership / token_counts.clamp(min=1)) @ torch.cat([contextual, static], -1)
        return EncodedBatch(vectors, token_counts[..., 0] == 0)

    def _tokenize_text(self, words: Words) -> tuple[list[int], list[int]]:
        """Return the token ids of `words`, and the position of the word that each token belongs to."""
        token_ids = [self.vocabulary["[CLS]"]]
        word_positions = [0]
        for position, word in enumerate(words, 1):
            word_token_ids = self._get_token_ids(word)
            token_ids += word_token_ids
            word_positions += [position] * len(word_token_ids)
        return [*token_ids, self.vocabulary["[SEP]"]], [*word_positions, 0]

    def _tokenize_word(self, word: str) -> list[int]:
        token_ids = self._tokenizer.encode(
            word, add_special_tokens=False, truncation=True, max_length=_MAX_TOKENS_PER_WORD
        )
        return token_ids or [self.vocabulary["[UNK]"]]


get_word_encoder = LazyModel(WordEncoder)


def pad_sequences(rows: Sequence[Sequence[int]], padding_value: int) -> Tensor:
    """Return `rows` as one tensor, right-padded with `padding_value`."""
    max_length = max(map(len, rows))
    return torch.tensor([[*row, *[padding_value] * (max_length - len(row))] for row in rows], dtype=torch.long)
