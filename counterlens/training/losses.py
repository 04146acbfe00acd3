"""CoCT's equation 1, L = L_br + L_ae + L_bt, plus the supervised loss. Each loss is a sum over examples."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from counterlens.agents.planner.decoding import translate_batch
from counterlens.agents.planner.encoder import EncodedBatch, WordEncoder, pad_sequences
from counterlens.agents.planner.network import MASKED_LOGIT, TranslationModel
from counterlens.agents.planner.operations import END, Operations, assemble_program, get_slots
from counterlens.agents.planner.tokenization import MAX_WORDS, SpellingCorrector, Words, find_copy_indices, split_words
from counterlens.programs.schema import format_program
from counterlens.training.dataset import TrainingExample
from counterlens.training.question_decoder import QuestionDecoder
from counterlens.training.sampler import ExamplePair

WORD_DROPOUT = 0.1


def compute_bias_robust_loss(original: Tensor, counterfactual: Tensor, mask: Tensor) -> Tensor:
    """Return equation 2, -Σᵢ pⁱ log p̂ⁱ, with each side in turn as the target.

    Args:
        original: Log-probabilities [pairs, steps, operations] for the original questions.
        counterfactual: The same for the counterfactual questions.
        mask: [pairs, steps], True at the steps that contribute.
    """
    symmetric_terms = original.exp().detach() * counterfactual + counterfactual.exp().detach() * original
    return -symmetric_terms.sum(-1)[mask].sum()


def drop_words(words: Words, rng: random.Random) -> Words:
    """Drop each of `words` with probability `WORD_DROPOUT`. The result is never empty."""
    return tuple(word for word in words if rng.random() >= WORD_DROPOUT) or words


def serialize_program(operations: Operations, parameters: Sequence[str] | None) -> Words:
    """Return the program of `operations` and `parameters` as encoder input: find dog , query color."""
    program = assemble_program(operations, parameters or ())
    return split_words(format_program(program, ", "))[:MAX_WORDS]


@dataclass
class Objective:
    """Computes the losses of `model` and `question_decoder`, over features from the frozen `encoder`."""

    model: TranslationModel
    question_decoder: QuestionDecoder
    encoder: WordEncoder

    def compute_pair_losses(self, pairs: Sequence[ExamplePair], loss_terms: Collection[str]) -> dict[str, Tensor]:
        """Return those of the supervised loss and L_br that are in `loss_terms`, from one pass over `pairs`."""
        examples = [pair[side] for side in (0, 1) for pair in pairs]
        examples = [example._replace(words=self._corrector.correct_words(example.words)) for example in examples]
        supervised_loss, function_logprobs = self._compute_program_loss(examples)
        losses = {}
        if "supervised" in loss_terms:
            losses["supervised"] = supervised_loss
        if "br" in loss_terms:
            step_counts = [
                len(original.operations) + 1 if original.operations == counterfactual.operations else 0
                for original, counterfactual in pairs
            ]
            mask = torch.arange(function_logprobs.shape[1]) < torch.tensor(step_counts)[:, None]
            original_logprobs, counterfactual_logprobs = function_logprobs.chunk(2)
            losses["br"] = compute_bias_robust_loss(original_logprobs, counterfactual_logprobs, mask)
        return losses

    def compute_autoencoding_loss(self, examples: Sequence[TrainingExample], rng: random.Random) -> Tensor:
        """Return L_ae: reconstruct the question and the program of each of `examples` after word dropout."""
        questions = [example.words for example in examples]
        noisy_programs = [
            example._replace(words=drop_words(serialize_program(example.operations, example.parameters), rng))
            for example in examples
        ]
        noisy_questions = [drop_words(words, rng) for words in questions]
        question_loss = self.question_decoder.compute_loss(self._embed_texts(noisy_questions), questions)
        program_loss, _ = self._compute_program_loss(noisy_programs, is_program=True)
        return question_loss + program_loss

    def compute_back_translation_loss(self, examples: Sequence[TrainingExample], rng: random.Random) -> Tensor:
        """Return L_bt: translate each side of `examples` with the model, apply word dropout, and translate back."""
        questions = [example.words for example in examples]
        programs = [serialize_program(example.operations, example.parameters) for example in examples]
        with torch.no_grad():
            translations = translate_batch(self.model, self._embed_texts(questions), questions)
            generated_questions = self.question_decoder.generate(self._embed_texts(programs, is_program=True))
        noisy_programs = [
            drop_words(serialize_program(translation.operations, translation.parameters), rng)
            for translation in translations
        ]
        noisy_questions = [
            example._replace(words=drop_words(words, rng))
            for example, words in zip(examples, generated_questions, strict=True)
        ]
        source = self._embed_texts(noisy_programs, is_program=True)
        question_loss = self.question_decoder.compute_loss(source, questions)
        program_loss, _ = self._compute_program_loss(noisy_questions)
        return question_loss + program_loss

    def _embed_texts(self, texts: Sequence[Words], *, is_program: bool = False) -> EncodedBatch:
        return self.model.shared(self.encoder(texts), is_program=is_program)

    def _compute_program_loss(
        self, examples: Sequence[TrainingExample], *, is_program: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy of the programs given the words, and the operations' log-probabilities."""
        source = self._embed_texts([example.words for example in examples], is_program=is_program)
        operation_ids = self.model.operation_table.ids
        rows = [[operation_ids[operation] for operation in (*example.operations, END)] for example in examples]
        targets = pad_sequences(rows, -1)
        logprobs = self.model.functions(source, targets[:, :-1].clamp(min=0))
        loss = nn.functional.nll_loss(logprobs.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="sum")
        return loss + self._compute_parameter_loss(source, examples), logprobs

    def _compute_parameter_loss(self, source: EncodedBatch, examples: Sequence[TrainingExample]) -> Tensor:
        """Marginalize over the outputs that decode to each parameter. A parameter that has none is ignored."""
        rows = [row for row, example in enumerate(examples) if example.parameters]
        if not rows:
            return torch.zeros(())
        logprobs = self.model.arguments(source.select_rows(rows), [examples[row].operations for row in rows])
        target_rows = [indices or [-1] for row in rows for indices in self._get_parameter_targets(examples[row])]
        targets = pad_sequences(target_rows, -1)
        target_logprobs = logprobs.gather(1, targets.clamp(min=0)).masked_fill(targets < 0, MASKED_LOGIT)
        return -target_logprobs.logsumexp(-1)[targets[:, 0] >= 0].sum()

    def _get_parameter_targets(self, example: TrainingExample) -> list[list[int]]:
        """Return, for each slot of `example`, the output indices that decode to its parameter."""
        targets = []
        for slot, parameter in zip(get_slots(example.operations), example.parameters or (), strict=True):
            indices = [len(self._phrase_ids) + index for index in find_copy_indices(parameter, example.words)]
            if (slot, parameter) in self._phrase_ids:
                indices.insert(0, self._phrase_ids[slot, parameter])
            targets.append(indices)
        return targets

    @cached_property
    def _phrase_ids(self) -> dict[tuple[str, str], int]:
        return {phrase: index for index, phrase in enumerate(self.model.config.phrases)}

    @cached_property
    def _corrector(self) -> SpellingCorrector:
        return SpellingCorrector(self.model.config.words, self.encoder.vocabulary)
