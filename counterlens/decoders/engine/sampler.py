"""From logits to tokens and scores. Requests with the same combiner are processed together, on the device."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from counterlens.decoders.engine.request import GenerationState, Request, ScoringState
from counterlens.errors import CounterlensError, DecodingError


def process_logits(requests: Sequence[Request], logits: Tensor) -> None:
    """Advance each of `requests` by one step, with one transfer from the device.

    Args:
        requests: Requests that are not finished.
        logits: Raw logits, [rows, vocabulary]: for each request, for each of its streams, `num_logits` rows.
    """
    row_indices: dict[Any, list[list[int]]] = {}
    batches: dict[Any, list[Any]] = defaultdict(list)
    row = 0
    for request in requests:
        key = type(request), request.combiner, len(request.prompts)
        batches[key].append(request)
        num_logits = request.num_logits
        for stream_rows in row_indices.setdefault(key, [[] for _ in request.prompts]):
            stream_rows.extend(range(row, row + num_logits))
            row += num_logits
    results = []
    for key, batch in batches.items():
        batch_logits = logits[_to_device(row_indices[key], logits)].float()  # [streams, positions, vocabulary]
        results.append((_score_targets if key[0] is ScoringState else _sample_tokens)(batch, batch_logits))
    values = iter(torch.cat([result.flatten() for result in results]).tolist() if results else [])
    for batch, result in zip(batches.values(), results, strict=True):
        for request in batch:
            try:
                if isinstance(request, ScoringState):
                    _deliver_scores(request, values)
                else:
                    _deliver_samples(request, values, row_size=result.shape[1])
            except CounterlensError as error:
                request.finish(error)


def _score_targets(requests: list[ScoringState], logits: Tensor) -> Tensor:
    """Return the combined log-probability of every target token of `requests`, flattened."""
    logprobs = requests[0].combiner(logits.log_softmax(-1)).log_softmax(-1)
    targets = [token_ids for request in requests for token_ids in request.target_token_ids]
    positions = [position for position, token_ids in enumerate(targets) for _ in token_ids]
    indices = _to_device([positions, [token_id for token_ids in targets for token_id in token_ids]], logits)
    return logprobs[indices[0], indices[1]]


def _sample_tokens(requests: list[GenerationState], logits: Tensor) -> Tensor:
    """Return a row for each position: the token id, its logprob, each stream's, then the top logprobs and their ids."""
    first_positions = accumulate((request.num_logits for request in requests), initial=0)
    requests_by_position = dict(zip(first_positions, requests, strict=False))
    _apply_repetition_penalties(requests_by_position, logits)
    stream_logprobs = logits.log_softmax(-1)
    scores = requests[0].combiner(stream_logprobs)
    if any(
        request.grammar or request.has_output_penalties or request.sampling_params.suppressed_token_ids
        for request in requests
    ):
        scores = scores.clone()  # a combiner may return a view of `stream_logprobs`
        _suppress_tokens(requests_by_position, scores)
        _apply_output_penalties(requests_by_position, scores)
        _apply_grammar_masks(requests_by_position, scores)
    logprobs = scores.log_softmax(-1)  # one NaN or overflow makes a whole row NaN
    token_ids = logprobs.max(-1).indices
    _draw_random_tokens(requests_by_position, logprobs, token_ids)
    _force_tokens(requests_by_position, token_ids)
    token_ids = token_ids[:, None]
    columns = [token_ids, logprobs.gather(1, token_ids), *(stream.gather(1, token_ids) for stream in stream_logprobs)]
    if num_alternatives := max(request.sampling_params.top_logprobs for request in requests):
        columns += logprobs.topk(min(num_alternatives, logprobs.shape[1]))
    return torch.cat(columns, dim=1)  # token ids are exact in fp32


def _apply_repetition_penalties(requests: dict[int, GenerationState], logits: Tensor) -> None:
    """Apply transformers' penalty to each stream's `logits`, over that stream's prompt and output."""
    _, num_positions, vocabulary_size = logits.shape
    indices, penalties = [], []
    for position, request in requests.items():
        for stream, prompt in enumerate(request.prompts if request.has_repetition_penalty else ()):
            token_ids = np.array(prompt.token_ids + request.output_token_ids)
            token_ids = token_ids[token_ids < vocabulary_size]  # an image token may have no logit
            indices.append((stream * num_positions + position) * vocabulary_size + token_ids)
            penalties.append(np.full(len(token_ids), request.sampling_params.repetition_penalty, np.float32))
    if indices:
        index, penalty = _to_device(np.concatenate(indices), logits), _to_device(np.concatenate(penalties), logits)
        selected = logits.view(-1)[index]
        logits.view(-1)[index] = torch.where(selected < 0, selected * penalty, selected / penalty)


def _apply_output_penalties(requests: dict[int, GenerationState], scores: Tensor) -> None:
    """Subtract OpenAI's frequency and presence penalties from `scores`."""
    indices, penalties = [], []
    for position, request in requests.items():
        params = request.sampling_params
        for token_id, count in Counter(request.output_token_ids if request.has_output_penalties else ()).items():
            indices.append((position, token_id))
            penalties.append(params.presence_penalty + count * params.frequency_penalty)
    if indices:
        positions, token_ids = _to_device(indices, scores).unbind(1)
        scores[positions, token_ids] -= _to_device(np.array(penalties, np.float32), scores)


def _suppress_tokens(requests: dict[int, GenerationState], scores: Tensor) -> None:
    for position, request in requests.items():
        if token_ids := request.sampling_params.suppressed_token_ids:
            scores[position : position + request.num_logits, _to_device(token_ids, scores)] = -math.inf


def _apply_grammar_masks(requests: dict[int, GenerationState], scores: Tensor) -> None:
    for position, request in requests.items():
        if request.grammar:
            is_allowed = _to_device(request.grammar.compute_token_mask(scores.shape[1]), scores)
            scores[position].masked_fill_(~is_allowed, -math.inf)


def _draw_random_tokens(requests: dict[int, GenerationState], logprobs: Tensor, token_ids: Tensor) -> None:
    """Replace the greedy `token_ids` of the requests that have a temperature, by inverse transform sampling."""
    positions, settings = [], []
    vocabulary_size = logprobs.shape[1]
    for position, request in requests.items():
        if not request.is_greedy and len(request.output_token_ids) >= len(request.forced_token_ids):
            params = request.sampling_params
            uniform = torch.rand(1, generator=request.generator).item()
            positions.append(position)
            settings.append((params.temperature, params.top_k or vocabulary_size, params.top_p, uniform))
    if not positions:
        return
    index = _to_device(positions, logprobs)
    temperature, top_k, top_p, uniform = _to_device(np.array(settings, np.float32), logprobs).split(1, dim=1)
    sorted_logprobs, sorted_ids = logprobs[index].sort(descending=True)
    ranks = torch.arange(vocabulary_size, device=logprobs.device)
    scaled = (sorted_logprobs - sorted_logprobs[:, :1]) / temperature
    probabilities = scaled.masked_fill(ranks >= top_k, -math.inf).softmax(-1)
    is_beyond_top_p = (probabilities.cumsum(-1) - probabilities >= top_p) & (ranks > 0)
    cumulative = probabilities.masked_fill(is_beyond_top_p, 0).cumsum(-1)
    drawn_ranks = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp_max(vocabulary_size - 1)
    token_ids[index] = sorted_ids.gather(1, drawn_ranks)[:, 0]


def _force_tokens(requests: dict[int, GenerationState], token_ids: Tensor) -> None:
    forced: list[tuple[int, int]] = []
    for position, request in requests.items():
        start = len(request.output_token_ids)
        forced += enumerate(request.forced_token_ids[start : start + request.num_logits], position)
    if forced:
        positions, forced_ids = _to_device(forced, token_ids).unbind(1)
        token_ids[positions] = forced_ids


def _deliver_scores(request: ScoringState, values: Iterator[float]) -> None:
    logprobs = [list(islice(values, len(token_ids))) for token_ids in request.target_token_ids]
    for row in logprobs:
        _check_finite(row)
    request.finish(logprobs)


def _deliver_samples(request: GenerationState, values: Iterator[float], row_size: int) -> None:
    rows = [list(islice(values, row_size)) for _ in range(request.num_logits)]
    if request.grammar:
        request.grammar.check_error()
    streams_end = 2 + len(request.prompts)
    top_ids_start = (streams_end + row_size) // 2
    samples = []
    for row in rows:
        _check_finite(row[:streams_end])
        top_pairs = zip(row[top_ids_start:], row[streams_end:top_ids_start], strict=True)
        alternatives = [
            (int(token_id), logprob)
            for token_id, logprob in islice(top_pairs, request.sampling_params.top_logprobs)
            if logprob > -math.inf
        ]
        samples.append((int(row[0]), row[1], row[2:streams_end], alternatives))
    request.accept_tokens(samples)


def _check_finite(logprobs: list[float]) -> None:
    if any(map(math.isnan, logprobs)):
        raise DecodingError("the model's scores are not finite (NaN or overflow); try precision 'exact'")


def _to_device(values: Any, like: Tensor) -> Tensor:
    """Copy `values` to the device of `like`, without waiting for the kernels that are queued there."""
    return torch.from_numpy(np.asarray(values)).to(like.device, non_blocking=like.is_cuda)
