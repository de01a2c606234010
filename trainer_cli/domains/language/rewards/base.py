"""The `Reward` interface, its adapter for users' functions, and the named rewards of a task."""

import asyncio
import copy
import inspect
import math
import statistics
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from torch import nn

from trainer_cli import registry
from trainer_cli.config.options import build_component
from trainer_cli.config.schema import Component, ComponentMarker
from trainer_cli.domains.language.rewards.records import PromptRecord
from trainer_cli.errors import InputError, RunError, format_truncated_list
from trainer_cli.utils.user_code import is_user_file

RewardOption = Annotated[Component, ComponentMarker("reward", type_of_paths="reward_model")]
_TRL_KEYWORDS = ("completions", "completion_ids")
_MAX_EXCERPT_LENGTH = 200


class Reward(ABC):
    """Scores completions. A higher score is better."""

    @abstractmethod
    def score_completions(self, records: Sequence[PromptRecord], completions: Sequence[str]) -> list[float]:
        """Return a finite score for each completion. `records[i]` is the row that `completions[i]` answers."""

    def check_records(self, records: Sequence[PromptRecord]) -> None:  # noqa: B027
        """Raise `InputError` if no completion of one of `records` could be scored."""

    def load_model(self) -> nn.Module | None:
        """Load and return the model that `score_completions` runs, if there is one."""
        return None

    def compute_split_score(
        self, records: Sequence[PromptRecord], completions: Sequence[str], scores: Sequence[float]
    ) -> float:
        """Return the metric of a full split, given the `scores` of its completions."""
        return statistics.fmean(scores)


class FunctionReward(Reward):
    """Calls a user's `function(prompts, completions, **columns)`, and validates its result.

    The function receives the columns that it declares, or all of them if it has `**columns`. `bound_names` are the
    parameters that the config sets.
    """

    def __init__(self, name: str, function: Callable[..., Any], bound_names: Sequence[str]) -> None:
        if not callable(function):
            raise InputError(f"the reward {name} is a class without `__call__(self, prompts, completions, **columns)`.")
        self.name = name
        self.function = function
        parameters = list(inspect.signature(function).parameters.values())
        # TRL passes keywords, so its users' functions often omit `prompts`.
        self._passes_keywords = any(parameter.name in _TRL_KEYWORDS for parameter in parameters)
        self._accepts_all_columns = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named_parameters = [
            parameter
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        positional_parameters = [] if self._passes_keywords else parameters[:2]
        self._excluded_names = [*bound_names, *(parameter.name for parameter in positional_parameters)]
        self._declared_names = [parameter.name for parameter in named_parameters]
        self._required_names = [
            parameter.name
            for parameter in named_parameters
            if parameter.default is parameter.empty and parameter not in positional_parameters
        ]

    def check_records(self, records: Sequence[PromptRecord]) -> None:
        for record in records:
            available_names = ["prompts", "completions", *_get_columns(record)]
            for name in self._required_names:
                if name not in available_names:
                    raise InputError(
                        f"The reward {self.name} has the parameter `{name}`, but {record.location} has only the "
                        f"columns {format_truncated_list(record.columns)}. Rename it, or give it a default."
                    )

    def score_completions(self, records: Sequence[PromptRecord], completions: Sequence[str]) -> list[float]:
        try:
            result = self._call_function(records, completions)
        except Exception as error:
            raise self._build_sample_error(error, records, completions) from error
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(completions):
            actual = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.80}"
            raise RunError(
                f"The reward {self.name} must return a list of {len(completions)} numbers, one for each completion, "
                f"but it returned {actual}."
            )
        scores = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
        check_scores(self.name, records, completions, scores)
        return [float(score) for score in scores]

    def _call_function(self, records: Sequence[PromptRecord], completions: Sequence[str]) -> Any:
        rows = [_get_columns(record) for record in records]
        names = dict.fromkeys(name for row in rows for name in row)
        # The values are copied, so that a function which modifies them does not affect the next reward or epoch.
        keywords: dict[str, list[Any]] = {name: [copy.deepcopy(row.get(name)) for row in rows] for name in names}
        prompts = [copy.deepcopy(record.prompt) for record in records]
        arguments: tuple[list[Any], ...] = (prompts, list(completions))
        if self._passes_keywords:
            keywords |= {"prompts": prompts, "completions": list(completions)}
            arguments = ()
        accepted_keywords = {
            name: values
            for name, values in keywords.items()
            if (self._accepts_all_columns or name in self._declared_names) and name not in self._excluded_names
        }
        result = self.function(*arguments, **accepted_keywords)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def _build_sample_error(
        self, error: Exception, records: Sequence[PromptRecord], completions: Sequence[str]
    ) -> RunError:
        """Return an error that names the first sample that reproduces `error`, or else the rows of all `records`."""
        for record, completion in zip(records, completions, strict=True):
            try:
                self._call_function([record], [completion])
            except Exception as sample_error:
                if type(sample_error) is type(error):
                    sample = format_sample(record, completion)
                    return RunError(f"The reward {self.name} raised {_format_error(sample_error)}\n{sample}")
        locations = format_truncated_list(dict.fromkeys(record.location for record in records))
        return RunError(f"The reward {self.name} raised {_format_error(error)}\n  in the batch of: {locations}")


def check_scores(name: str, records: Sequence[PromptRecord], completions: Sequence[str], scores: Sequence[Any]) -> None:
    """Raise a `RunError` that names the first sample whose score is not a finite number."""
    for record, completion, score in zip(records, completions, scores, strict=True):
        if not (isinstance(score, int | float) and math.isfinite(score)):
            raise RunError(
                f"The reward {name} returned {score!r:.80}, but must return a finite number.\n"
                f"{format_sample(record, completion)}"
            )


def _get_columns(record: PromptRecord) -> dict[str, Any]:
    return record.columns if record.reference is None else {"reference": record.reference} | record.columns


def format_sample(record: PromptRecord, completion: str) -> str:
    prompt = record.conversation.messages[-1]["content"]
    return (
        f"  sample: {record.location}\n  prompt: {prompt[:_MAX_EXCERPT_LENGTH]!r}\n"
        f"  completion: {completion[:_MAX_EXCERPT_LENGTH]!r}"
    )


def _format_error(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    origin = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{origin}"


def build_rewards(configs: Sequence[Component], config_path: str) -> dict[str, Reward]:
    """Return the rewards by the names under which they are logged. A repeated name gets a suffix, such as `_2`."""
    rewards: dict[str, Reward] = {}
    for index, config in enumerate(configs):
        reward = build_component("reward", config, f"{config_path}.{index}")
        if not isinstance(reward, Reward):
            reward = FunctionReward(config.type, reward, list(config.options))
        base_name = registry.to_snake_case(config.type.rpartition(".")[2])
        candidate_names = [base_name, *(f"{base_name}_{suffix_number}" for suffix_number in range(2, index + 2))]
        rewards[next(name for name in candidate_names if name not in rewards)] = reward
    return rewards


def load_reward_models(rewards: Mapping[str, Reward], prefix: str) -> dict[str, nn.Module]:
    """Return the models of `rewards`, for `Task.build_auxiliary_models`, under names that start with `prefix`."""
    models = {f"{prefix}.{name}": reward.load_model() for name, reward in rewards.items()}
    return {name: model for name, model in models.items() if model is not None}
