"""The options of `trainer predict` that a request to a deployed model may set."""

from collections.abc import Collection
from contextlib import suppress

from trainer_cli import registry
from trainer_cli.errors import InputError
from trainer_cli.inference.held_out import ensure_postprocessing
from trainer_cli.inference.prediction.predictor import Predictor
from trainer_cli.manifest import CommandOption

_CORE_PREDICT_OPTIONS = (
    CommandOption("probabilities", bool, "Add every class's probability."),
    CommandOption("interval", float, "Add `lower` and `upper` with this coverage.", minimum=0.001, maximum=0.999),
    CommandOption("explain", int, "Add this many columns that moved each prediction most.", minimum=1),
)
_REQUEST_OPTION_TYPES = (bool, int, float, str, list[str])  # A path is never accepted.


def list_available_options(predictor: Predictor) -> list[str]:
    """Return the predictor's options. Intervals are fitted now or excluded, so that no request reads held-out data."""
    with suppress(InputError):
        ensure_postprocessing(predictor.model, for_intervals=True)
        return list(predictor.option_names)
    return [name for name in predictor.option_names if name != "interval"]


def list_request_options(option_names: Collection[str]) -> list[CommandOption]:
    """Return the declarations of those of `option_names` that a request may set."""
    domain_options = [
        option for manifest in registry.MANIFESTS for option in manifest.commands.options.get("predict", ())
    ]
    return [
        option
        for option in (*_CORE_PREDICT_OPTIONS, *domain_options)
        if option.name in option_names and option.value_type in _REQUEST_OPTION_TYPES
    ]
