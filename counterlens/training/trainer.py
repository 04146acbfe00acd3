"""The optimizer step. It depends only on the seed and the step's index, so a run can resume at any step."""

import random

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from counterlens.agents.planner.encoder import get_word_encoder
from counterlens.agents.planner.network import PlannerConfig, TranslationModel
from counterlens.decoders.kernels.linear import create_bf16_kernel, select_float_kernel
from counterlens.retrieval.embeddings import EMBEDDING_DIM
from counterlens.training.config import TrainingConfig
from counterlens.training.losses import Objective
from counterlens.training.question_decoder import QuestionDecoder
from counterlens.training.sampler import BatchSampler
from counterlens.training.warm_start import copy_weights

_WARMUP_FRACTION = 0.04
_UNSUPERVISED_BATCH_SIZE = 16  # examples for L_ae and L_bt
_BACK_TRANSLATION_START_FRACTION = 0.25  # earlier translations are noise
_OPTIMIZER_KEY_PREFIX = "adam."


class Trainer:
    """Trains a model of `planner_config` on batches from `sampler`, with the options in `config`.

    The model starts from the weights of `initial_model`, if it is given.
    """

    def __init__(
        self,
        sampler: BatchSampler,
        planner_config: PlannerConfig,
        config: TrainingConfig,
        initial_model: TranslationModel | None = None,
    ) -> None:
        self.sampler = sampler
        self.config = config
        encoder = get_word_encoder()
        static_vectors = encoder([(word,) for word in planner_config.words]).vectors[:, 1, EMBEDDING_DIM:]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.seed)
            model = TranslationModel(planner_config)
            question_decoder = QuestionDecoder(planner_config, static_vectors)
        if initial_model:
            copy_weights(initial_model, model)
        self.objective = Objective(model, question_decoder, encoder)
        self._networks = nn.ModuleList([model, question_decoder])
        self._optimizer = torch.optim.AdamW(
            self._networks.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True
        )
        self._use_bf16 = select_float_kernel() is create_bf16_kernel

    def run_step(self, step: int) -> None:
        """Update the weights on the batch of the zero-based `step`."""
        # On sequences this short, the math attention backend is faster than flash attention.
        with torch.autocast("cpu", torch.bfloat16, enabled=self._use_bf16), sdpa_kernel(SDPBackend.MATH):
            losses = self.compute_losses(step)
        if not losses:
            return
        self._optimizer.zero_grad()
        loss = torch.stack(list(losses.values())).sum() / (2 * self.config.batch_size)
        loss.backward()
        nn.utils.clip_grad_norm_(self._networks.parameters(), 1.0, foreach=True)
        self._optimizer.param_groups[0]["lr"] = self._get_learning_rate(step)
        self._optimizer.step()

    def compute_losses(self, step: int) -> dict[str, Tensor]:
        """Return the losses that are evaluated at `step`, by name."""
        loss_terms = self.config.loss_terms
        pairs = self.sampler.get_batch(self.config.seed, step, self.config.batch_size)
        losses = {}
        if "supervised" in loss_terms or "br" in loss_terms:
            losses = self.objective.compute_pair_losses(pairs, loss_terms)
        examples = [original for original, _ in pairs if original.parameters][:_UNSUPERVISED_BATCH_SIZE]
        if examples and step % self.config.unsupervised_interval == 0:
            if "ae" in loss_terms:
                losses["ae"] = self.objective.compute_autoencoding_loss(examples, self._create_rng("ae", step))
            if "bt" in loss_terms and step >= _BACK_TRANSLATION_START_FRACTION * self.config.steps:
                losses["bt"] = self.objective.compute_back_translation_loss(examples, self._create_rng("bt", step))
        return losses

    def state_dict(self) -> dict[str, Tensor]:
        """Return the weights and the optimizer's state as one flat mapping."""
        optimizer_state = {
            f"{_OPTIMIZER_KEY_PREFIX}{parameter_index}.{name}": tensor
            for parameter_index, parameter_state in self._optimizer.state_dict()["state"].items()
            for name, tensor in parameter_state.items()
        }
        return self._networks.state_dict() | optimizer_state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the `state` that `state_dict` returned."""
        weights = {}
        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            if key.startswith(_OPTIMIZER_KEY_PREFIX):
                _, parameter_index, name = key.split(".")
                optimizer_state.setdefault(int(parameter_index), {})[name] = tensor.clone()
            else:
                weights[key] = tensor
        self._networks.load_state_dict(weights)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": optimizer_state})

    def _get_learning_rate(self, step: int) -> float:
        """Linear warmup, then linear decay to zero."""
        progress = (step + 0.5) / self.config.steps
        return self.config.learning_rate * min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))

    def _create_rng(self, loss_term: str, step: int) -> random.Random:
        return random.Random(f"{self.config.seed} {loss_term} {step}")
