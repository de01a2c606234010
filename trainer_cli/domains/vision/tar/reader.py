"""The `shards` source's reader for WebDataset tar files."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from trainer_cli.config.schema import Component
from trainer_cli.data.encoders.base import IdentityEncoder
from trainer_cli.data.ops.base import get_height_and_width
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.sources.base import Source
from trainer_cli.data.streams.shard_files import ShardFile
from trainer_cli.data.streams.shard_order import Shard, ShardSlice
from trainer_cli.data.streams.shard_reader import ShardReader
from trainer_cli.domains.vision.encoders.images import ImageEncoder
from trainer_cli.domains.vision.tar.samples import TarFields, TarSamples
from trainer_cli.domains.vision.tar.shard import TarShard
from trainer_cli.errors import format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import escape_unprintable, log


@declare_capabilities(Capability.BUILT_IN)
class TarShardReader(ShardReader):
    """Reads samples whose input is an image or an .npy array."""

    exclusive_options = ("input", "size")

    @classmethod
    def get_file_source_config(cls, options: Mapping[str, Any], spec: DataSpec) -> Component | None:
        encoder = spec.inputs.get("input")
        if type(encoder) is IdentityEncoder:
            return Component(type="arrays")
        if type(encoder) is ImageEncoder:
            image_options = {name: options[name] for name in ("size", "fit", "channels") if name in options}
            return Component(type="image_folder", **image_options)
        return None

    def open_shard(self, file: ShardFile) -> Shard:
        return TarShard(file)

    def build_source(self, slices: list[ShardSlice], display_name: str) -> Source:
        source = TarSamples(slices, self._fields)
        new_names = [name for name in source.list_unused_members() if name not in self._logged_names]
        if new_names:
            self._logged_names.update(new_names)
            log.info(f"Not used in the shards {self.path}: {escape_unprintable(format_truncated_list(new_names))}.")
        return source

    @cached_property
    def _logged_names(self) -> set[str]:
        return set()

    @cached_property
    def _fields(self) -> TarFields:
        options = self.options
        size = get_height_and_width(options["size"]) if options["size"] else None
        encoder = ImageEncoder(size=size, fit=options["fit"], channels=options["channels"])
        target = options["target"] if isinstance(options["target"], str) else None
        return TarFields(encoder, options["input"], target, options["keep"] or [])
