"""Training a reward model: a scalar head with the Bradley-Terry loss."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from trainer_cli.config.schema import Direction, NonNegative
from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.head_spec import HeadSpec
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.models import families
from trainer_cli.domains.language.post_training import preference_task
from trainer_cli.domains.language.speedups.token_layouts import find_needed_tokens
from trainer_cli.errors import InputError
from trainer_cli.execution.trial_step import limit_rows
from trainer_cli.tasks.base import DRY_RUN_ROW_COUNT, Losses, Task
from trainer_cli.tasks.model_call import extract_logits
from trainer_cli.tasks.supervised import to_full_precision
from trainer_cli.utils.capabilities import Capability, declare_capabilities

if TYPE_CHECKING:
    from trainer_cli.inference.loaded_model import LoadedModel
    from trainer_cli.inference.prediction.predictor import Predictor


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class RewardModel(Task):
    """Trains one output to be higher for `chosen` than for `rejected`. Metrics: `reward_accuracy`, `reward_margin`.

    `center_weight` penalizes the square of each pair's summed rewards, which keeps their mean near 0.
    """

    target_kind = "tokens"
    disables_dropout = True  # It would add different noise to the two rewards of a pair.
    metrics_need_full_outputs = False

    def __init__(self, data_spec: DataSpec, center_weight: NonNegative = 0.0) -> None:
        self.spec = data_spec
        self.center_weight = center_weight

    @classmethod
    def get_head_spec(cls, data_spec: DataSpec) -> HeadSpec:
        return HeadSpec(1)

    def check_loader(self, loader: Loader, is_training: bool) -> None:
        preference_task.check_preference_loader(loader, "reward_model", requires_pairs=True)

    def shorten_dry_run_batch(self, model: nn.Module, batch: Batch) -> Batch:
        return limit_rows(batch, DRY_RUN_ROW_COUNT)

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the reward of each candidate, of shape (rows, candidates)."""
        if isinstance(batch["input"], Mapping):
            return compute_rewards(model, **batch["input"])
        is_token = find_needed_tokens(batch["target"].flatten(0, -2) != IGNORED_TARGET)
        return compute_rewards(model, batch["input"].flatten(0, -2), is_token).view(batch["target"].shape[:-1])

    def loss(self, outputs: Tensor, batch: Batch) -> Losses:
        margins = outputs[:, 0] - outputs[:, 1]
        losses = -nn.functional.logsigmoid(margins) + self.center_weight * outputs.sum(1).square()
        return {"loss": losses.mean(), **preference_task.compute_margin_metrics(margins)}

    def get_metric_directions(self) -> Mapping[str, Direction]:
        return preference_task.METRIC_DIRECTIONS

    def build_predictor(self, model: "LoadedModel") -> "Predictor":
        from trainer_cli.domains.language.post_training.reward_prediction import RewardPredictor

        return RewardPredictor(model)


def compute_rewards(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """Return one reward for each right-padded sequence. The padding may have any token ID."""
    if families.is_transformers_model(model):  # A decoder's head reads the last token that is not its padding token.
        input_ids = input_ids.where(attention_mask.bool(), families.get_text_config(model).pad_token_id)
    rewards = extract_logits(model(input_ids=input_ids, attention_mask=attention_mask.long()))
    if not isinstance(rewards, Tensor) or rewards.numel() != input_ids.shape[0]:
        actual = f"shape {tuple(rewards.shape)}" if isinstance(rewards, Tensor) else f"a {type(rewards).__name__}"
        raise InputError(f"A reward model must return one value for each sequence, but it returned {actual}.")
    return to_full_precision(rewards).flatten()
