"""Resolving the config of a source, and building sources on demand."""

from collections.abc import Callable, Iterator, Mapping

from trainer_cli import registry
from trainer_cli.config.schema import Component, TrainerConfig
from trainer_cli.data.sources.base import Source
from trainer_cli.errors import InputError
from trainer_cli.utils.urls import find_urls


class LazySources(Mapping[str, Source]):
    """A config's sources by split name. Each is built on first access, because that may download its files."""

    def __init__(self, configs: Mapping[str, Component], build_source: Callable[[Component, str], Source]) -> None:
        self._configs = configs
        self._build_source = build_source
        self._sources: dict[str, Source] = {}

    def __getitem__(self, split: str) -> Source:
        if split not in self._sources:
            self._sources[split] = self._build_source(self._configs[split], split)
        return self._sources[split]

    def __contains__(self, split: object) -> bool:
        return split in self._configs

    def __iter__(self) -> Iterator[str]:
        return iter(self._configs)

    def __len__(self) -> int:
        return len(self._configs)


def find_source_class(source_config: Component) -> type[Source] | None:
    """Return the `Source` subclass that `source_config` names, or None if it names a user's dataset."""
    factory = registry.resolve_component("source", source_config.type)
    return factory if isinstance(factory, type) and issubclass(factory, Source) else None


def is_source_class(source_config: Component) -> bool:
    return find_source_class(source_config) is not None


def resolve_source_entry(source_config: Component, config: TrainerConfig) -> Component:
    """Return `source_config` with the options from `Source.resolve_options`, which may download files.

    Raise `InputError` if it contains a URL from an untrusted stored config.
    """
    if untrusted_urls := config._untrusted_urls.intersection(find_urls(source_config.options)):
        raise InputError(
            f"The saved config is untrusted and would read {min(untrusted_urls)}. Pass the data with "
            "--input or your own config with --config, or add --trust-code if you trust the model's origin."
        )
    source_class = find_source_class(source_config)
    if source_class is None:
        return source_config
    return source_config.model_copy(update=source_class.resolve_options(source_config.options, config))
