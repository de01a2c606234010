"""Group relative policy optimization (Shao et al., 2024), with one update for each batch of completions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from trainer_cli.config.schema import Count, Direction, NonNegative, Positive
from trainer_cli.data.batch import Batch, select_rows
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.generation.sampling import SamplingOptions
from trainer_cli.domains.language.grpo.source import RECORD_KEY, iterate_record_chunks
from trainer_cli.domains.language.models.router_loss import has_router_loss
from trainer_cli.domains.language.post_training.completion_batches import build_completion_batch
from trainer_cli.domains.language.post_training.completion_task import CompletionTask
from trainer_cli.domains.language.rewards.base import RewardOption, load_reward_models
from trainer_cli.domains.language.rewards.generating_task import GeneratingTask, check_rewards
from trainer_cli.domains.language.rewards.records import PromptRecord
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import DRY_RUN_ROW_COUNT, Losses
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.randomness import derive_seed

if TYPE_CHECKING:
    from trainer_cli.engine.hook import Hook

_PLACEHOLDER_LENGTH_KEY = "placeholder_length"
_GROUP_STATISTIC_NAMES = ("completion_length", "truncated_fraction", "tied_fraction")
_STANDARD_DEVIATION_EPSILON = 1e-4
_MAX_DRY_RUN_LENGTH = 16


@dataclass(frozen=True)
class Group:
    """The completions of one prompt. `scores` has a row for each completion and a column for each reward."""

    record: PromptRecord
    completions: list[list[int]]
    texts: list[str]
    scores: np.ndarray
    truncated_count: int = 0


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Grpo(CompletionTask, GeneratingTask):
    """Samples `group_size` completions of each prompt, and reinforces those with higher `rewards`. Metric: `reward`.

    `beta` weights the KL divergence from the model that the run started from.
    """

    not_saved = (*GeneratingTask.not_saved, "rewards", "latest_groups")
    default_monitor = "val/reward"

    def __init__(
        self,
        data_spec: DataSpec,
        rewards: list[RewardOption],
        reward_weights: list[Annotated[float, Field(allow_inf_nan=False)]] | None = None,
        group_size: Annotated[int, Field(ge=2)] = 8,
        max_new_tokens: Count = 256,
        temperature: Positive = 1.0,
        beta: NonNegative = 0.0,
        scale_rewards: bool = True,
        generation_metrics: list[RewardOption] | None = None,
    ) -> None:
        super().__init__(data_spec)
        if not rewards:
            raise InputError(
                "rewards=[] must list at least one built-in reward (see `trainer list rewards`), reward model's path, "
                "or function `f(prompts, completions, **columns)`, as in `rewards: [my_code.reward]`."
            )
        self.configure_generation(generation_metrics, max_new_tokens)
        self.rewards = self.build_saved_rewards(rewards, "rewards")
        self.reward_weights = [1.0] * len(rewards) if reward_weights is None else reward_weights
        if len(self.reward_weights) != len(rewards) or not any(self.reward_weights):
            raise InputError(
                f"reward_weights={reward_weights} must have a number for each of the rewards "
                f"({', '.join(self.rewards)}), and not only zeros."
            )
        self.group_size = group_size
        self.temperature = temperature
        self.beta = beta
        self.scale_rewards = scale_rewards
        self.uses_reference = beta > 0
        self.seed = torch.initial_seed()  # The builder derives it from train.seed.
        self.latest_groups: list[Group] = []  # This rank's groups in the latest training step.

    @property
    def generates_text(self) -> bool:
        return True

    @property
    def reward_names(self) -> list[str]:
        """The logged names of the total reward and of each unweighted one."""
        return ["reward", *(f"reward_{name}" for name in self.rewards)]

    def prepare_batch(self, model: nn.Module, batch: Batch) -> Batch:
        """Sample and score the groups, and return their tokens, advantages and statistics, with a row for each."""
        records = batch[RECORD_KEY]
        if self._context.is_dry_run:  # It neither generates nor calls a reward.
            length = batch.get(_PLACEHOLDER_LENGTH_KEY, [_MAX_DRY_RUN_LENGTH])[0]
            groups = [self._build_placeholder_group(record, batch["input"].shape[1], length) for record in records]
        else:
            groups = self._sample_local_groups([] if self._context.is_dummy_batch else records)
        # The engine averages over rows and ranks. This factor turns that into a mean over the global batch's tokens.
        token_count = sum(len(tokens) for group in groups for tokens in group.completions)
        loss_scale = self._sum_over_ranks(len(groups)) / self._sum_over_ranks(token_count)
        groups = groups or [self._build_placeholder_group(record, 1, 1) for record in records]

        rewards = np.stack([self.compute_total_rewards(group) for group in groups])
        is_tied = (rewards == rewards[:, :1]).all(1)
        advantages = np.where(is_tied[:, None], 0, rewards - rewards.mean(1, keepdims=True))
        if self.scale_rewards:
            advantages /= rewards.std(1, ddof=1, keepdims=True) + _STANDARD_DEVIATION_EPSILON
        statistics = [
            self._compute_statistics(group, is_group_tied) for group, is_group_tied in zip(groups, is_tied, strict=True)
        ]
        if not (self.beta or has_router_loss(model)):  # A tied group then has no gradient, so its tokens are skipped.
            groups = [
                self._build_placeholder_group(group.record, 1, 1) if is_group_tied else group
                for group, is_group_tied in zip(groups, is_tied, strict=True)
            ]

        device = self.forward_pass.group.device
        prepared_batch = build_completion_batch([(group.record.tokens, group.completions) for group in groups], device)
        row_values = {"advantages": advantages, "statistics": statistics, "loss_scale": [loss_scale] * len(groups)}
        for name, values in row_values.items():
            prepared_batch[name] = copy_to_device(torch.tensor(values, dtype=torch.float32), device)
        if self.beta:
            with self.reference.activate_weights():
                prepared_batch["reference_log_probabilities"] = self.compute_log_probabilities(prepared_batch)
        return {"id": batch["id"], **prepared_batch}

    def compute_objective(self, log_probabilities: Tensor, batch: Batch) -> Losses:
        def average_over_tokens(values: Tensor) -> Tensor:
            return (values.where(batch["target"] != IGNORED_TARGET, 0).sum((1, 2)) * batch["loss_scale"]).mean()

        # The completions come from the current weights, so the probability ratio is 1 and needs no clipping.
        ratios = (log_probabilities - log_probabilities.detach()).exp()
        losses = {"loss": average_over_tokens(-batch["advantages"][..., None] * ratios)}
        losses |= zip([*self.reward_names, *_GROUP_STATISTIC_NAMES], batch["statistics"].mean(0), strict=True)
        if self.beta:
            log_ratios = batch["reference_log_probabilities"] - log_probabilities
            losses["kl"] = average_over_tokens((log_ratios.exp() - log_ratios - 1) * ratios)
            losses["loss"] = losses["loss"] + self.beta * losses["kl"]
        return losses

    def compute_total_rewards(self, group: Group) -> np.ndarray:
        """Return the weighted sum of each completion's rewards."""
        return (group.scores * self.reward_weights).sum(1)

    def _compute_statistics(self, group: Group, is_tied: bool) -> list[float]:
        """Return the values of `reward_names` and `_GROUP_STATISTIC_NAMES`."""
        mean_rewards = [self.compute_total_rewards(group).mean(), *group.scores.mean(0)]
        mean_length = sum(map(len, group.completions)) / self.group_size
        return [*mean_rewards, mean_length, group.truncated_count / self.group_size, float(is_tied)]

    def _sum_over_ranks(self, value: int) -> int:
        return sum(self.forward_pass.group.all_gather_integer(value))

    def _sample_local_groups(self, records: list[PromptRecord]) -> list[Group]:
        """Return a group for each of this rank's `records`. All ranks must call this together."""
        process_group = self.forward_pass.group
        start = sum(process_group.all_gather_integer(len(records))[: process_group.rank])
        if self.is_model_sharded:
            all_records = [
                record for rank_records in process_group.all_gather_object(records) for record in rank_records
            ]
            groups = self._sample_groups(all_records, 0)[start : start + len(records)]
        else:
            groups = self._sample_groups(records, start) if records else []
        if not self._context.is_evaluating:
            self.latest_groups = groups
        return groups

    def _sample_groups(self, records: Sequence[PromptRecord], first_index: int) -> list[Group]:
        """Return a scored group for each of `records`, which start at `first_index` in the global batch.

        Every evaluation uses the same random numbers for a prompt, so that its rewards differ only with the weights.
        """
        seeds = [
            derive_seed(self.seed, *(() if self._context.is_evaluating else (self.step, index)), *record.tokens)
            for index, record in enumerate(records, first_index)
        ]
        prompts = [record.tokens for record in records]
        options = SamplingOptions(self.temperature)
        with self.open_generator() as generator:
            completions = generator.generate_completions(prompts, self.max_new_tokens, self.group_size, options, seeds)
        texts = list(map(generator.decode_completion, completions))
        repeated_records = [record for record in records for _ in range(self.group_size)]
        scores = np.array(self.score_completions(self.rewards, repeated_records, texts))
        groups = []
        for index, record in enumerate(records):
            rows = slice(index * self.group_size, (index + 1) * self.group_size)
            tokens = [completion.tokens for completion in completions[rows]]
            truncated_count = sum(completion.is_truncated for completion in completions[rows])
            groups.append(Group(record, tokens, texts[rows], scores[rows], truncated_count))
        return groups

    def _build_placeholder_group(self, record: PromptRecord, prompt_length: int, completion_length: int) -> Group:
        """Return a group with `prompt_length` and `completion_length` tokens, and arbitrary completions and scores."""
        tokens = record.tokens
        completions = [[tokens[index % len(tokens)]] * completion_length for index in range(self.group_size)]
        scores = np.outer(np.arange(self.group_size), self.reward_weights)
        return Group(replace(record, tokens=tokens[-prompt_length:]), completions, [""] * self.group_size, scores)

    def shorten_dry_run_batch(self, model: nn.Module, batch: Batch) -> Batch:
        """Shorten prompts and completions by the same factor, so that the memory estimate covers `max_new_tokens`."""
        assert self.max_new_tokens
        batch = select_rows(batch, slice(DRY_RUN_ROW_COUNT))
        full_length = batch["input"].shape[1]
        prompt_length = min(math.ceil(full_length / self.max_new_tokens), _MAX_DRY_RUN_LENGTH)
        completion_length = min(self.max_new_tokens * prompt_length // full_length + 1, _MAX_DRY_RUN_LENGTH)
        lengths = [completion_length] * len(batch[RECORD_KEY])
        return batch | {"input": batch["input"][:, :prompt_length], _PLACEHOLDER_LENGTH_KEY: lengths}

    def check_loader(self, loader: Loader, is_training: bool) -> None:
        for records in iterate_record_chunks(loader):
            check_rewards(self.rewards, records, "task.rewards")
        super().check_loader(loader, is_training)

    def build_auxiliary_models(self) -> Mapping[str, nn.Module]:
        return {**super().build_auxiliary_models(), **load_reward_models(self.rewards, "rewards")}

    def get_metric_directions(self) -> Mapping[str, Direction]:
        return {**super().get_metric_directions(), **dict.fromkeys(self.reward_names, "max")}

    def build_default_hooks(self) -> dict[str, "Hook"]:
        from trainer_cli.domains.language.grpo.sample_completions import SampleCompletions

        return {"sample_completions": SampleCompletions()}
