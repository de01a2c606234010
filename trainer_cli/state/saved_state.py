"""The serializable form of a set of objects' state."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from trainer_cli.state.stored_keys import check_known_keys
from trainer_cli.state.tree import are_scalars

_OBJECT_KEYS = ("slots", "was", "removed", "recipe", "contents", "removes", "view", "array_view", "gradient")
_CODE_TAGS = ("class", "closure", "code", "enum")


@dataclass
class SavedState:
    """Each field maps object names, such as `model.head`, to their state. The field names are stored keys."""

    objects: dict[str, Any] = field(default_factory=dict)  # An object's changed slots, or how to create a new object.
    state_dicts: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)  # Unchanged tensors and arrays, or their digests.
    unserializable: dict[str, str] = field(default_factory=dict)  # A description of each value that was not saved.
    initial_values: dict[str, Any] = field(default_factory=dict)  # The records of `InitialValues`.

    @classmethod
    def from_dict(cls, stored_state: Mapping[str, Any], location: str) -> "SavedState":
        """Build it from stored data. Raises `UnknownStoredKeyError`, which names `location`, for an undefined key."""
        check_known_keys(stored_state, (section.name for section in fields(cls)), location)
        state = cls(**stored_state)
        for name, saved_object in state.objects.items():
            check_known_keys(saved_object, _OBJECT_KEYS, f"{location}: {name}")
        return state

    def merge(self, other_state: "SavedState") -> "SavedState":
        """Return the union with `other_state`, whose entries take precedence."""
        return SavedState(**{section: entries | vars(other_state)[section] for section, entries in vars(self).items()})

    def get_code_names(self) -> set[str]:
        """Return the names of the classes and functions that a restore would resolve."""
        code_names: set[str] = set()
        pending_nodes = list(self.objects.values())
        while pending_nodes:
            node = pending_nodes.pop()
            if isinstance(node, dict):
                pending_nodes += node.values()
                if not node.keys().isdisjoint(_CODE_TAGS):
                    tag_values = (node.get(tag) for tag in _CODE_TAGS)
                    code_names.update(value for value in tag_values if isinstance(value, str) and ":" in value)
            elif isinstance(node, list) and not are_scalars(node):
                pending_nodes += node
        return code_names

    def exclude_entries(self, entry_names: Collection[str]) -> "SavedState":
        """Return a copy without the objects in `entry_names` and their descendants."""
        prefixes = tuple(f"{name}." for name in entry_names)
        sections = {}
        for section, entries in vars(self).items():
            sections[section] = {name: value for name, value in entries.items() if not f"{name}.".startswith(prefixes)}
        return SavedState(**sections)
