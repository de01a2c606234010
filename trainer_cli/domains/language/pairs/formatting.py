"""How `trainer inspect` prints the texts of a pair."""

from trainer_cli.data.batch import Sample
from trainer_cli.data.encoders.tokens import Tokenizer
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.embedding.tokens import get_embedding_tokens
from trainer_cli.domains.language.pairs.text_keys import ABSENT_KEY, TEXT_KEYS_FIELD
from trainer_cli.utils.log import escape_unprintable, format_count


def format_pair(sample: Sample, spec: DataSpec) -> str | None:
    """Return an embedding model's texts as it reads them, with prompts and truncation, or None for another model."""
    encoder = get_embedding_tokens(spec)
    if encoder is None:
        return None
    tokenizer = Tokenizer(encoder.definition)
    score = f": score {sample['target']:g}" if "target" in sample else ""
    lines = [f"sample {sample['id']}{score}"]
    inputs = sample["input"]
    for index, key in enumerate(sample[TEXT_KEYS_FIELD].tolist()):
        if key != ABSENT_KEY:
            role = ("anchor", "positive", "negative")[min(index, 2)]
            token_ids = inputs["input_ids"][index][inputs["attention_mask"][index] != 0].tolist()
            text = escape_unprintable(tokenizer.decode(token_ids))
            lines.append(f"  {role}, {format_count(len(token_ids), 'token')}: {text}")
    return "\n".join(lines)
