"""Kahneman-Tversky optimization, which needs only a label for each completion."""

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import Count, Positive
from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.host_copies import copy_to_device, read_on_host
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.rows import pad_sequences
from trainer_cli.domains.language.post_training.preference_task import (
    PreferenceTask,
    check_preference_loader,
    compute_margin_metrics,
)
from trainer_cli.domains.language.preferences.rows import LABEL_KEY
from trainer_cli.domains.language.rewards.base import RewardOption
from trainer_cli.domains.language.speedups.token_layouts import find_needed_tokens
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import Losses
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_Completion = tuple[list[int], list[int]]  # Its targets, and the inputs of all but the first of them.


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Kto(PreferenceTask):
    """Raises the probability of desirable completions, and lowers that of the others. A pair has one of each.

    Metrics: `reward_accuracy`, `reward_margin`, `kl`.
    """

    uses_reference = True

    def __init__(
        self,
        data_spec: DataSpec,
        beta: Positive = 0.1,
        desirable_weight: Positive = 1.0,
        undesirable_weight: Positive = 1.0,
        generation_metrics: list[RewardOption] | None = None,
        max_new_tokens: Count | None = None,
    ) -> None:
        super().__init__(data_spec)
        self.configure_generation(generation_metrics, max_new_tokens)
        self.beta = beta
        self.desirable_weight = desirable_weight
        self.undesirable_weight = undesirable_weight

    def check_loader(self, loader: Loader, is_training: bool) -> None:
        check_preference_loader(loader, "kto", requires_pairs=False)
        super().check_loader(loader, is_training)
        if is_training and loader.batch_size < 2:
            raise InputError(
                f"task.type=kto pairs each prompt with another row's completion, so "
                f"data.batch_size={loader.batch_size} must be at least 2. To save memory, set train.micro_batch_size."
            )

    def prepare_batch(self, model: nn.Module, batch: Batch) -> Batch:
        """Add the reference's values and the KL estimate. That has no gradient, so the batch can then be split."""
        reference_sums = self.compute_reference_sums(batch)
        return batch | {"reference": reference_sums, "kl": self._estimate_kl(batch).repeat(len(reference_sums), 1)}

    def compute_objective(self, log_probabilities: Tensor, batch: Batch) -> Losses:
        is_desirable = batch[LABEL_KEY]
        rewards = self.beta * (log_probabilities.sum(-1) - batch["reference"] - batch["kl"])
        margins = rewards.where(is_desirable, -rewards)
        losses = torch.sigmoid(-margins)
        weighted_losses = torch.where(is_desirable, self.desirable_weight * losses, self.undesirable_weight * losses)
        return {"loss": weighted_losses.mean(), **compute_margin_metrics(margins), "kl": batch["kl"].mean()}

    def _estimate_kl(self, batch: Batch) -> Tensor:
        """Return the mean log-ratio of each prompt with the previous row's completions, over all ranks, clamped at 0.

        It is 0 for a batch of one row.
        """
        context = self._context
        group = context.group
        assert group
        prompts, completions = _split_sequences(batch)
        local_summary = None if context.is_dummy_batch else (len(prompts), completions[-1])
        summaries = group.all_gather_object(local_summary)
        # The ranks in cyclic order, from this rank to its predecessor.
        ordered_summaries = list(filter(None, summaries[group.rank :] + summaries[: group.rank]))
        row_count = sum(rank_row_count for rank_row_count, _ in ordered_summaries)
        if row_count == 1:
            return torch.zeros((), device=group.device)
        mismatched_batch = self._build_mismatched_batch(prompts, [ordered_summaries[-1][1], *completions[:-1]])
        mismatched_batch = {name: copy_to_device(values, group.device) for name, values in mismatched_batch.items()}
        log_probabilities = self.compute_log_probabilities(mismatched_batch)
        with self.reference.activate_weights():
            log_ratios = (log_probabilities - self.compute_log_probabilities(mismatched_batch)).sum(-1)
        log_ratio_sum = group.all_reduce_sum(log_ratios.mean(1).sum() * (not context.is_dummy_batch))
        return (log_ratio_sum / row_count).clamp(min=0)

    def _build_mismatched_batch(self, prompts: list[list[int]], completions: list[list[_Completion]]) -> Batch:
        encoder = self.spec.get_target_encoder(ChatTokens)
        assert encoder
        inputs = []
        targets = []
        for prompt, row_completions in zip(prompts, completions, strict=True):
            max_length = max(len(prompt), min(encoder.max_length, encoder.positions or encoder.max_length) - 1)
            for completion_targets, completion_inputs in row_completions:
                inputs.append([*prompt, *completion_inputs][:max_length])
                targets.append([*[IGNORED_TARGET] * (len(prompt) - 1), *completion_targets][:max_length])
        fields = {"input": pad_sequences(inputs), "target": pad_sequences(targets, IGNORED_TARGET)}
        return {name: values.unflatten(0, (len(prompts), -1)) for name, values in fields.items()}


def _split_sequences(batch: Batch) -> tuple[list[list[int]], list[list[_Completion]]]:
    """Return each row's prompt, which is the tokens before its first target, and each row's completions."""
    prompts = []
    completions = []
    for inputs, targets in zip(read_on_host(batch["input"]), read_on_host(batch["target"]), strict=True):
        is_trained = targets != IGNORED_TARGET
        starts = is_trained.int().argmax(1).tolist()
        ends = find_needed_tokens(is_trained).sum(1).clamp(min=1).tolist()
        prompts.append(inputs[0, : starts[0] + 1].tolist())
        completions.append(
            [
                (targets[index, start:end].tolist(), inputs[index, start + 1 : end].tolist())
                for index, (start, end) in enumerate(zip(starts, ends, strict=True))
            ]
        )
    return prompts, completions
