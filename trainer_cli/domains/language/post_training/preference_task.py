"""What the tasks that read the `preference` source have in common."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from trainer_cli.config.schema import Direction
from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.host_copies import read_on_host
from trainer_cli.data.loaders.base import Loader
from trainer_cli.domains.language.post_training.completion_task import CompletionTask
from trainer_cli.domains.language.preferences.rows import LABEL_KEY
from trainer_cli.domains.language.rewards.generating_task import GeneratingTask
from trainer_cli.domains.language.speedups.token_layouts import find_needed_tokens
from trainer_cli.engine.hook import Hook
from trainer_cli.errors import InputError

METRIC_DIRECTIONS: Mapping[str, Direction] = {"reward_accuracy": "max", "reward_margin": "max"}
_MAX_TIED_MARGIN = 1e-5  # Rounding alone causes such margins, as in a first step with micro-batches.


class PreferenceTask(CompletionTask, GeneratingTask):
    """A task that trains a language model on the log-probabilities of full completions."""

    def get_metric_directions(self) -> Mapping[str, Direction]:
        return {**super().get_metric_directions(), **METRIC_DIRECTIONS}

    def build_default_hooks(self) -> Mapping[str, Hook]:
        from trainer_cli.domains.language.sample_answers import SampleAnswers

        return {"sample_answers": SampleAnswers()}

    def compute_reference_sums(self, batch: Batch) -> Tensor:
        """Return the reference's log-probability of each completion. Each is computed only once in a run."""
        keys = _hash_completions(batch, self._context.is_evaluating)
        sums = self.reference.compute_cached_values(
            keys, lambda: self.compute_log_probabilities(batch).sum(-1).flatten()
        )
        return sums.view(batch["target"].shape[:-1])


def check_preference_loader(loader: Loader, task_name: str, requires_pairs: bool) -> None:
    """Raise `InputError` unless `loader` yields preferences, which with `requires_pairs` must be pairs."""
    labels = loader.get_first_batch(1).get(LABEL_KEY)
    if labels is None:
        raise InputError(
            f"task.type={task_name} requires sources of type `preference`, but the batches have no `{LABEL_KEY}`. Set "
            "the source's `type`."
        )
    if requires_pairs and labels.shape[1] != 2:
        raise InputError(
            f"task.type={task_name} requires pairs of `chosen` and `rejected`, but the data has one labelled "
            "completion in each row. Set task.type: kto."
        )


def compute_margin_metrics(margins: Tensor) -> dict[str, Tensor]:
    """Return the mean of `margins`, and the fraction of them that is positive. A tie counts as one half."""
    signs = margins.detach().sign() * (margins.abs() > _MAX_TIED_MARGIN)
    return {"reward_accuracy": (signs.mean() + 1) / 2, "reward_margin": margins.mean()}


def _hash_completions(batch: Batch, is_evaluating: bool) -> list[int]:
    """Return a hash of each sequence without its padding.

    Validation and training have different hashes, so that an additional validation cannot affect a later step.
    """
    inputs = read_on_host(batch["input"]).flatten(0, -2)
    targets = read_on_host(batch["target"]).flatten(0, -2)
    lengths = find_needed_tokens(targets != IGNORED_TARGET).sum(1).tolist()
    sequences = torch.stack([inputs, targets], -1).numpy()
    return [
        xxhash.xxh3_64_intdigest(sequence[:length].tobytes(), int(is_evaluating)) - 2**63
        for sequence, length in zip(sequences, lengths, strict=True)
    ]
