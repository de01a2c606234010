"""How `trainer inspect` prints a window of a tagged text."""

import itertools

import numpy as np
from rich.console import Console
from rich.text import Text

from trainer_cli.data.batch import Sample
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.entities.tags import TagSet
from trainer_cli.domains.language.entities.tokens import get_window_tokens
from trainer_cli.utils.log import escape_unprintable, format_count

_COLORS = ("cyan", "yellow", "green", "magenta", "red", "blue")


def format_tagged_window(sample: Sample, spec: DataSpec) -> str | None:
    """Return the tagged tokens of the window, as text with `[entity LABEL]`, or None for another model.

    On a terminal, each label has a colour.
    """
    encoder = get_window_tokens(spec)
    if encoder is None:
        return None
    tag_set = TagSet.from_spec(spec)
    is_tagged = (sample["target"] != IGNORED_TARGET).numpy()
    token_ids = sample["input"]["input_ids"].numpy()[is_tagged].tolist()
    entities = tag_set.find_entities(sample["target"].numpy()[is_tagged])
    boundaries = np.column_stack([entities.first_indices, entities.last_indices + 1]).ravel().tolist()
    segments = []
    for index, (start, end) in enumerate(itertools.pairwise([0, *boundaries, len(token_ids)])):
        text = escape_unprintable(encoder.decode_tokens(token_ids[start:end]).strip())
        if index % 2:
            label_index = entities.label_indices[index // 2]
            label = escape_unprintable(tag_set.labels[label_index])
            segments.append(Text(f"[{text} {label}]", f"bold {_COLORS[label_index % len(_COLORS)]}"))
        elif text:
            segments.append(Text(text))
    console = Console(soft_wrap=True)
    with console.capture() as capture:
        console.print(Text(" ").join(segments), end="")
    heading = f"sample {sample['id']}: {format_count(len(is_tagged), 'token')}, {len(token_ids):,} tagged"
    return f"{heading}\n  {capture.get()}"
