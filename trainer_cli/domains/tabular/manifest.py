"""The components that the tabular domain registers with the core."""

from trainer_cli.domains.tabular.command_manifest import COMMANDS
from trainer_cli.manifest import Manifest

MANIFEST = Manifest(
    components={
        "model": {
            "tabular": "domains.tabular.models.tabular:Tabular",
        },
        "source": {
            "table": "domains.tabular.source:TableSource",
        },
        "shard_reader": {
            "parquet": "domains.tabular.shards:TableShardReader",
            "jsonl": "domains.tabular.shards:TableShardReader",
        },
        "encoder": {
            "number": "domains.tabular.encoders.numbers:NumberEncoder",
            "date": "domains.tabular.encoders.dates:DateEncoder",
            "category": "domains.tabular.encoders.categories:CategoryEncoder",
            "vector": "domains.tabular.encoders.vectors:VectorEncoder",
            "free_text": "domains.tabular.encoders.text:TextEncoder",
        },
    },
    commands=COMMANDS,
    behavior_changes=("domains.tabular.behavior_changes:list_behavior_changes",),
)
