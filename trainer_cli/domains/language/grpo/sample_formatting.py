"""How `trainer inspect` prints a prompt."""

from trainer_cli.data.batch import Sample
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.grpo.source import RECORD_KEY
from trainer_cli.utils.log import escape_unprintable, format_count


def format_prompt(sample: Sample, spec: DataSpec) -> str | None:
    """Return the rendered prompt and its reference, or None if the sample is not from the source `prompts`."""
    encoder = spec.get_target_encoder(ChatTokens)
    if encoder is None or RECORD_KEY not in sample:
        return None
    record = sample[RECORD_KEY]
    text = encoder.build_tokenizer().decode(record.tokens, clean_up_tokenization_spaces=False)
    lines = [
        f"sample {sample['id']}: {format_count(len(record.tokens), 'token')}",
        f"  prompt: {escape_unprintable(text)}",
    ]
    if record.reference is not None:
        lines.append(f"  reference: {escape_unprintable(str(record.reference))}")
    return "\n".join(lines)
