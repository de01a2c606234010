"""Bug fixes in this domain that change how a run stored in an earlier format version resumes."""

from trainer_cli.config.options import build_component
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.domains.language.chat.conversations import read_conversations
from trainer_cli.domains.language.chat.messages import parse_list
from trainer_cli.domains.language.chat.source import ChatSource
from trainer_cli.domains.language.text_records import is_record_corpus


def list_behavior_changes(format_version: int, config: TrainerConfig, process_count: int) -> list[str]:
    """Describe the fixes since `format_version` that affect a run with `config` on `process_count` processes."""
    source_config = config.data.train
    if format_version > 2 or source_config is None:
        return []
    if source_config.type == "text" and is_record_corpus(build_component("source", source_config, "data.train").path):
        return ["data.train: the records were tokenized as raw JSON, and now only their `text` values are"]
    if source_config.type == "chat":
        source = build_component("source", source_config, "data.train")
        return [f"data.train: {change}" for change in _list_chat_changes(source)]
    return []


def _list_chat_changes(source: ChatSource) -> list[str]:
    with source.open_table() as table:
        columns = source.resolve_columns(table)
        conversations = read_conversations(table, columns)
        rows = range(table.row_count)
        has_system_list = columns.system and any(map(parse_list, table.read_strings(columns.system, rows)))
    messages = [message for conversation in conversations for message in conversation.messages]
    is_affected_by_change = {
        "responses that are marked as excluded by a key other than a message's `weight` are no longer trained on": any(
            conversation.has_excluded_responses for conversation in conversations
        ),
        "tools and tool calls are now normalized, and each call ends with a stop token": (
            any(conversation.tools for conversation in conversations)
            or any("tool_calls" in message for message in messages)
        ),
        "a `developer` message that the template dropped is now rendered as a system message": any(
            message["role"] == "developer" for message in messages
        ),
        "`context` was dropped beside `input`, and now follows it": len(columns.contexts) > 1,
        "a list in `system` was read as JSON, and now is read as text": has_system_list,
    }
    return [change for change, is_affected in is_affected_by_change.items() if is_affected]
