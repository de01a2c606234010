"""Direct preference optimization, and its variants."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from trainer_cli.config.schema import Count, NonNegative, Positive
from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.host_copies import copy_to_device, read_on_host
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.post_training.preference_task import (
    PreferenceTask,
    check_preference_loader,
    compute_margin_metrics,
)
from trainer_cli.domains.language.rewards.base import RewardOption
from trainer_cli.domains.language.speedups.token_layouts import find_needed_tokens
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import Losses
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_DEFAULT_BETA = 0.1
_DEFAULT_SIMPO_BETA = 2.0  # It scales a mean over tokens, not a sum.
_DEFAULT_SIMPO_GAMMA = 0.5
_MAX_LOG_PROBABILITY = -1e-7  # The odds of a probability of 1 are infinite.


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Dpo(PreferenceTask):
    """Raises the probability of `chosen` over `rejected`. Metrics: `reward_accuracy`, `reward_margin`.

    `beta` defaults to 0.1, or to 2 for `simpo`, whose target margin `gamma` defaults to 0.5.
    """

    def __init__(
        self,
        data_spec: DataSpec,
        beta: Positive | None = None,
        loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid",
        gamma: NonNegative | None = None,
        generation_metrics: list[RewardOption] | None = None,
        max_new_tokens: Count | None = None,
    ) -> None:
        super().__init__(data_spec)
        self.configure_generation(generation_metrics, max_new_tokens)
        if gamma is not None and loss != "simpo":
            raise InputError(f"gamma={gamma} applies only to loss=simpo, but loss={loss}.")
        self.beta = beta or (_DEFAULT_SIMPO_BETA if loss == "simpo" else _DEFAULT_BETA)
        self.gamma = _DEFAULT_SIMPO_GAMMA if gamma is None else gamma
        self.loss_type = loss
        self.uses_reference = loss in ("sigmoid", "ipo")

    def check_loader(self, loader: Loader, is_training: bool) -> None:
        check_preference_loader(loader, "dpo", requires_pairs=True)
        super().check_loader(loader, is_training)

    def prepare_batch(self, model: nn.Module, batch: Batch) -> Batch:
        if self.uses_reference:
            return batch | {"reference": self.compute_reference_sums(batch)}
        return self._add_prompt_targets(batch) if self.loss_type == "orpo" else batch

    def compute_objective(self, log_probabilities: Tensor, batch: Batch) -> Losses:
        is_completion = batch.get("is_completion", batch["target"] != IGNORED_TARGET)
        lengths = is_completion.sum(-1).clamp(min=1)
        sums = log_probabilities.where(is_completion, 0).sum(-1)
        scores = sums - batch["reference"] if self.uses_reference else sums / lengths
        rewards = self.beta * scores
        margins = _subtract_rejected(rewards)
        if self.loss_type == "sigmoid":
            losses = -logsigmoid(margins)
        elif self.loss_type == "ipo":
            losses = (_subtract_rejected(scores / lengths) - 1 / (2 * self.beta)).square()
        elif self.loss_type == "simpo":
            losses = -logsigmoid(margins - self.gamma)
        else:
            log_odds = scores - torch.log(-torch.expm1(scores.clamp(max=_MAX_LOG_PROBABILITY)))
            likelihood_losses = -log_probabilities[:, 0].sum(-1) / batch["mean_token_count"]
            losses = likelihood_losses - self.beta * logsigmoid(_subtract_rejected(log_odds))
        return {"loss": losses.mean(), **compute_margin_metrics(margins), "chosen_reward": rewards[:, 0].mean()}

    def _add_prompt_targets(self, batch: Batch) -> Batch:
        """Return `batch` with a target at each position of the chosen sequences, for ORPO's likelihood term.

        That term is a mean over the tokens of all micro-batches and ranks, so each row gets `mean_token_count`.
        """
        context = self._context
        assert context.group
        targets = read_on_host(batch["target"]).clone()
        is_completion = targets != IGNORED_TARGET
        is_needed = find_needed_tokens(is_completion[:, 0])
        next_tokens = read_on_host(batch["input"])[:, 0].roll(-1, 1)
        targets[:, 0] = next_tokens.where(is_needed & ~is_completion[:, 0], targets[:, 0])
        local_counts = (0, 0) if context.is_dummy_batch else (int(is_needed.sum()), count_rows(batch))
        token_count, row_count = map(sum, zip(*context.group.all_gather_object(local_counts), strict=True))
        fields = {
            "target": targets,
            "is_completion": is_completion,
            "mean_token_count": torch.full([len(targets)], max(1, token_count) / row_count),
        }
        return batch | {name: copy_to_device(values, context.group.device) for name, values in fields.items()}


def _subtract_rejected(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]
