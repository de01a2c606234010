"""The base class of tasks that generate text during a run, and `task.generation_metrics`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from trainer_cli.config.schema import Component, Direction
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.rewards.base import FunctionReward, Reward, build_rewards, load_reward_models
from trainer_cli.domains.language.rewards.records import PromptProvider, PromptRecord
from trainer_cli.engine.forward import RESERVED_NAMES, ForwardPass
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import Task
from trainer_cli.tasks.metrics.base import build_metrics
from trainer_cli.utils.log import format_count, log
from trainer_cli.utils.tensors import is_sharded

if TYPE_CHECKING:
    from trainer_cli.domains.language.generation.text_generator import TextGenerator

# Ranks take full chunks, so that a prompt's batch, and with it the rounding, does not depend on the process count.
_PROMPTS_PER_CHUNK = {"cpu": 32, "cuda": 128}
_TRIAL_RECORD_COUNT = 2
_records_by_loader: WeakKeyDictionary[Loader, list[PromptRecord]] = WeakKeyDictionary()


class _ScoredCompletion(NamedTuple):
    text: str
    is_truncated: bool
    scores: tuple[float, ...]  # One for each metric.


class GeneratingTask(Task):
    """A task that can score greedy completions of an evaluation's prompts.

    Attributes:
        generation_metrics: The rewards that each evaluation reports, by name.
        max_new_tokens: The limit on a completion's length. None selects the generator's default.
        generation_context: Returns the context in which to generate. A speed-up may replace it.
    """

    not_saved: tuple[str, ...] = ("generation_metrics", "generation_context", "_generator")
    spec: DataSpec
    generation_metrics: Mapping[str, Reward] = {}
    max_new_tokens: int | None = None
    generation_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    _generator: "tuple[ForwardPass, TextGenerator] | None" = None

    def configure_generation(self, metric_configs: Sequence[Component] | None, max_new_tokens: int | None) -> None:
        """Apply the options `generation_metrics` and `max_new_tokens`. Call it in the constructor."""
        self.generation_metrics = self.build_saved_rewards(metric_configs or (), "generation_metrics")
        self.max_new_tokens = max_new_tokens

    def build_saved_rewards(self, configs: Sequence[Component], option_name: str) -> dict[str, Reward]:
        """Return the rewards of the task's option `option_name`, and add user-defined ones to the run's saved state."""
        rewards = build_rewards(configs, f"task.{option_name}")
        functions = {name: reward.function for name, reward in rewards.items() if isinstance(reward, FunctionReward)}
        if functions:  # In a dict, the parameters of a reward that is a module would count as the task's own.
            setattr(self, f"custom_{option_name}", SimpleNamespace(**functions))
        return rewards

    @property
    def generates_text(self) -> bool:
        """Whether training or evaluation generates completions."""
        return bool(self.generation_metrics)

    @property
    def forward_pass(self) -> ForwardPass:
        assert self._context.forward_pass, "The task is not attached to a model."
        return self._context.forward_pass

    @property
    def is_model_sharded(self) -> bool:
        """Whether each forward pass is a collective, so that all ranks must generate and score the same text."""
        return any(map(is_sharded, self.forward_pass.model.parameters()))

    @contextmanager
    def open_generator(self) -> Iterator["TextGenerator"]:
        """Yield a generator with the run's speed-ups. The weights must not change during the block."""
        from trainer_cli.domains.language.generation.text_generator import TextGenerator

        if self._generator is None or self._generator[0] is not self.forward_pass:
            self._generator = (self.forward_pass, TextGenerator(self.forward_pass, self.spec))
        with self.generation_context():
            yield self._generator[1]

    def score_completions(
        self, rewards: Mapping[str, Reward], records: Sequence[PromptRecord], texts: Sequence[str]
    ) -> list[tuple[float, ...]]:
        """Return, for each of `texts`, its score under each of `rewards`."""
        _ = self.auxiliary_models  # A saved model loads its reward models on first use.
        return list(zip(*(reward.score_completions(records, texts) for reward in rewards.values()), strict=True))

    def build_auxiliary_models(self) -> Mapping[str, nn.Module]:
        return load_reward_models(self.generation_metrics, "generation_metrics")

    def get_metric_directions(self) -> Mapping[str, Direction]:
        return {**super().get_metric_directions(), **dict.fromkeys(self.generation_metrics, "max")}

    def check_loader(self, loader: Loader, is_training: bool) -> None:
        if is_training or not self.generation_metrics:
            return
        other_names = {"loss", "samples", *RESERVED_NAMES}
        other_names.update(name for metric in build_metrics(self.metrics) for name in metric.directions)
        for name in other_names & self.generation_metrics.keys():
            raise InputError(
                f"task.generation_metrics: another value is already logged as `{name}`. Remove it from task.metrics, "
                "or rename the function."
            )
        records = _get_cached_records(loader)
        check_rewards(self.generation_metrics, records, "task.generation_metrics")
        # A faulty function would otherwise fail only at the first validation.
        trial_records = records[:_TRIAL_RECORD_COUNT]
        if all(isinstance(record.reference, str) for record in trial_records):
            references = [record.reference for record in trial_records]
            self.score_completions(self.generation_metrics, trial_records, references)

    def evaluate_loader(self, loader: Loader) -> dict[str, float]:
        if not self.generation_metrics:
            return {}
        records = sorted(_get_cached_records(loader), key=lambda record: len(record.tokens))
        completions = self._complete_on_all_ranks(records)
        truncated_count = sum(completion.is_truncated for completion in completions)
        if truncated_count and self.max_new_tokens is None:
            log.warning(
                f"task.generation_metrics: truncated {format_count(truncated_count, 'completion')} that did not end "
                "within the model's context or the default of task.max_new_tokens."
            )
        texts = [completion.text for completion in completions]
        return {
            name: reward.compute_split_score(records, texts, [completion.scores[index] for completion in completions])
            for index, (name, reward) in enumerate(self.generation_metrics.items())
        }

    def _complete_on_all_ranks(self, records: list[PromptRecord]) -> list[_ScoredCompletion]:
        """Return the scored greedy completion of each of `records`. All ranks must call this together."""
        group = self.forward_pass.group
        chunk_size = _PROMPTS_PER_CHUNK[group.device.type]
        chunk_starts = range(0, len(records), chunk_size)
        local_starts = chunk_starts if self.is_model_sharded else chunk_starts[group.rank :: group.size]
        with self.open_generator() as generator:
            chunks = {
                start: self._complete_chunk(generator, records[start : start + chunk_size]) for start in local_starts
            }
        for rank_chunks in group.all_gather_object(dict(chunks)):
            chunks |= rank_chunks
        return [completion for start in chunk_starts for completion in chunks[start]]

    def _complete_chunk(self, generator: "TextGenerator", records: list[PromptRecord]) -> list[_ScoredCompletion]:
        completions = generator.generate_completions([record.tokens for record in records], self.max_new_tokens)
        texts = list(map(generator.decode_completion, completions))
        scores = self.score_completions(self.generation_metrics, records, texts)
        return list(map(_ScoredCompletion, texts, (completion.is_truncated for completion in completions), scores))


def check_rewards(rewards: Mapping[str, Reward], records: Sequence[PromptRecord], config_path: str) -> None:
    """Raise an `InputError` that names `config_path` if one of `rewards` cannot score one of `records`."""
    for name, reward in rewards.items():
        try:
            reward.check_records(records)
        except InputError as error:
            raise InputError(f"{config_path} ({name}): {error}") from None


def _get_cached_records(loader: Loader) -> list[PromptRecord]:
    if not (isinstance(loader, IndexedLoader) and isinstance(loader.source, PromptProvider)):
        raise InputError(
            "task.generation_metrics needs prompts, but the evaluation data is not from the source `chat` or "
            "`prompts`. Set data.val to such a source, or set task.generation_metrics: null."
        )
    if loader not in _records_by_loader:
        _records_by_loader[loader] = loader.source.read_prompt_records(loader.get_row_indices())
    return _records_by_loader[loader]
