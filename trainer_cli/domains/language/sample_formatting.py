"""How `trainer inspect` prints a conversation."""

import itertools

from trainer_cli.data.batch import Sample
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.preferences.rows import LABEL_KEY
from trainer_cli.domains.language.speedups.token_layouts import find_needed_tokens
from trainer_cli.utils.log import escape_unprintable, format_count


def format_conversation(sample: Sample, spec: DataSpec) -> str | None:
    """Return the sample's text, divided into context and trained spans, or None if it is not a conversation."""
    encoder = spec.get_target_encoder(ChatTokens)
    if encoder is None:
        return None
    if LABEL_KEY in sample:
        return _format_preference(sample, encoder, scores_full_sequence=len(spec.tensors) > 1)
    inputs = sample["input"]
    targets = sample["target"].tolist()
    # The targets of an encoder-decoder model follow its input. Otherwise they are the input shifted by one token.
    token_ids = inputs["input_ids"].tolist() + targets if isinstance(inputs, dict) else inputs.tolist() + targets[-1:]
    trained_count = sum(target != IGNORED_TARGET for target in targets)
    heading = f"sample {sample['id']}: {format_count(len(token_ids), 'token')}, {trained_count:,} trained on"
    return "\n".join([heading, *_format_spans(token_ids, targets, encoder, "trained")])


def _format_preference(sample: Sample, encoder: ChatTokens, scores_full_sequence: bool) -> str:
    """Return the prompt once, and then each completion. A reward model scores all tokens of each."""
    labels = sample[LABEL_KEY].tolist()
    names = ["chosen", "rejected"] if len(labels) == 2 else ["desirable" if labels[0] else "undesirable"]
    lengths = find_needed_tokens(sample["target"] != IGNORED_TARGET).sum(1).tolist()
    lines = [f"sample {sample['id']}"]
    for name, padded_inputs, padded_targets, length in zip(
        names, sample["input"], sample["target"], lengths, strict=True
    ):
        inputs = padded_inputs[:length].tolist()
        targets = padded_targets[:length].tolist()
        if scores_full_sequence:
            spans = _format_spans(inputs, inputs, encoder, name)
        else:
            spans = _format_spans(inputs + targets[-1:], targets, encoder, name)
        lines += spans[1:] if lines[1:2] == spans[:1] else spans
    return "\n".join(lines)


def _format_spans(token_ids: list[int], targets: list[int], encoder: ChatTokens, trained_name: str) -> list[str]:
    """Return a line for each run of context tokens or trained tokens. `targets` are those of the last tokens."""
    trained_flags = [False] * (len(token_ids) - len(targets)) + [target != IGNORED_TARGET for target in targets]
    tokenizer = encoder.build_tokenizer()
    lines = []
    for is_trained, span in itertools.groupby(zip(token_ids, trained_flags, strict=True), lambda pair: pair[1]):
        text = tokenizer.decode([token_id for token_id, _ in span], clean_up_tokenization_spaces=False)
        lines.append(f"  {trained_name if is_trained else 'context'}: {escape_unprintable(text)}")
    return lines
