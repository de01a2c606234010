"""The built-in rewards that read only text. Each is between 0 and 1."""

import itertools
import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, NoReturn

from trainer_cli.domains.language.rewards.base import Reward
from trainer_cli.domains.language.rewards.records import PromptRecord
from trainer_cli.errors import InputError, format_suggestion, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.extras import import_optional

_NUMBER_PATTERN = re.compile(
    r"""
    (?P<minus>(?<![\w)])[-\u2212][$€£]?)?  # After a word, a digit or a parenthesis, it is a hyphen or an operator.
    (?P<magnitude>
        \d+/\d+(?![.,]?\d)
        | (?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d)) (?:\.\d+)? (?:[eE][-+]?\d{1,3}(?!\d))?
    )
    """,
    re.VERBOSE,
)
_LATEX_FRACTION_PATTERN = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_VALUE_PREFIX_PATTERN = re.compile(r"(\d[,.:' \xa0\u202f]|/|[\^_]\{?|\\sqrt\{?|\}\{)\Z")
_MAX_PREFIX_LENGTH = 8
# Japanese kana and Chinese characters are single tokens, since those scripts have no spaces between words.
_UNSPACED_CHARACTERS = "\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = re.compile(rf"[{_UNSPACED_CHARACTERS}]|[^\W_{_UNSPACED_CHARACTERS}]+")


class ReferenceReward(Reward):
    """Compares a completion with the row's reference, or with its `column`. A list contains several valid answers."""

    def __init__(self, column: str | None = None) -> None:
        self.column = column

    @abstractmethod
    def score_completion(self, completion: str, references: list[str]) -> float: ...

    def score_completions(self, records: Sequence[PromptRecord], completions: Sequence[str]) -> list[float]:
        samples = zip(records, completions, strict=True)
        return [self.score_completion(completion, self.read_references(record)) for record, completion in samples]

    def check_records(self, records: Sequence[PromptRecord]) -> None:
        for record in records:
            self.read_references(record)

    def read_references(self, record: PromptRecord) -> list[str]:
        """Return the valid answers of `record`. Raise `InputError` if it has none."""
        if self.column and self.column not in record.columns:
            suggestion = format_suggestion(self.column, record.columns)
            raise InputError(f"column='{self.column}' is not a column of {record.location}. {suggestion}")
        value = record.columns[self.column] if self.column else record.reference
        values = value if isinstance(value, list) else [value]
        references = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in values]
        if not values or None in values or not all(map(str.strip, references)):
            subject = f"`{self.column}`" if self.column else "the reference"
            raise InputError(
                f"{record.location}: {subject} is missing or empty. Fill it in, or set `column` to the one with the "
                f"expected answers, among {format_truncated_list(record.columns)}."
            )
        return references


@declare_capabilities(Capability.BUILT_IN)
class ExactMatch(ReferenceReward):
    """1 if the completion equals the reference, apart from surrounding whitespace."""

    def score_completion(self, completion: str, references: list[str]) -> float:
        return float(completion.strip() in map(str.strip, references))


@declare_capabilities(Capability.BUILT_IN)
class FinalNumber(ReferenceReward):
    """1 if the last number in the completion equals the last number in the reference."""

    def read_references(self, record: PromptRecord) -> list[str]:
        references = super().read_references(record)
        for reference in references:
            if not _has_unambiguous_final_number(reference):
                raise InputError(
                    f"{record.location}: the reference {reference[-40:]!r} has no final number in a form such as "
                    "-1,200.5 or 3/4. Correct it, or set `column` to the one with the expected numbers."
                )
        return references

    def score_completion(self, completion: str, references: list[str]) -> float:
        return float(find_final_number(completion) in map(find_final_number, references))


def find_final_number(text: str) -> Fraction | None:
    """Return the last number in `text`, such as `-1,200.5`, `3/4` or `1e-3`, or None if there is no valid one."""
    match = _match_final_number(text)
    if match is None:
        return None
    try:
        magnitude = Fraction(match["magnitude"].replace(",", ""))
    except (ValueError, ZeroDivisionError):  # Python limits the number of digits in an integer.
        return None
    return -magnitude if match["minus"] else magnitude


def _match_final_number(text: str) -> re.Match[str] | None:
    matches = list(_NUMBER_PATTERN.finditer(_LATEX_FRACTION_PATTERN.sub(r"\1/\2", text)))
    return matches[-1] if matches else None


def _has_unambiguous_final_number(text: str) -> bool:
    """Return whether the last number is valid, and is not only a part of a value such as `4,5`, `1 200` or `x^2`."""
    match = _match_final_number(text)
    if match is None or find_final_number(text) is None:
        return False
    is_prefixed = _VALUE_PREFIX_PATTERN.search(match.string[: match.start()][-_MAX_PREFIX_LENGTH:])
    return not (is_prefixed or match.string.startswith(("\\pi", "\\sqrt"), match.end()))


@declare_capabilities(Capability.BUILT_IN)
class ValidJson(Reward):
    """1 if the full completion is one JSON value."""

    def __init__(self) -> None:
        """It has no options."""

    def score_completions(self, records: Sequence[PromptRecord], completions: Sequence[str]) -> list[float]:
        return [float(is_valid_json(completion)) for completion in completions]


def is_valid_json(text: str) -> bool:
    """Return whether `text` is standard JSON, which has no `NaN` or `Infinity`."""

    def reject_constant(name: str) -> NoReturn:
        raise ValueError(name)

    try:
        json.loads(text, parse_constant=reject_constant)
    except (ValueError, RecursionError):
        return False
    return True


@declare_capabilities(Capability.BUILT_IN)
class RougeL(ReferenceReward):
    """The F1 score of the longest common subsequence of words with the reference."""

    def check_records(self, records: Sequence[PromptRecord]) -> None:
        self._build_scorer()
        super().check_records(records)

    def score_completion(self, completion: str, references: list[str]) -> float:
        return float(self._build_scorer().score_multi(references, completion)["rougeL"].fmeasure)

    def _build_scorer(self) -> Any:
        rouge_scorer = import_optional("rouge_score.rouge_scorer", "rouge_l", "rouge-score")
        return rouge_scorer.RougeScorer(["rougeL"], tokenizer=_UnicodeWordTokenizer())


class _UnicodeWordTokenizer:
    """Matches rouge-score's tokenizer on ASCII text, but keeps the non-ASCII letters that it removes."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD_PATTERN.findall(text.lower())


@declare_capabilities(Capability.BUILT_IN)
class Bleu(ReferenceReward):
    """SacreBLEU's score, divided by 100: of each completion as a reward, and of the full split as a metric."""

    def __init__(self, column: str | None = None, tokenizer: Literal["13a", "intl", "zh", "char"] = "13a") -> None:
        super().__init__(column)
        self.tokenizer = tokenizer

    def check_records(self, records: Sequence[PromptRecord]) -> None:
        import_optional("sacrebleu", "bleu")
        super().check_records(records)

    def score_completion(self, completion: str, references: list[str]) -> float:
        sacrebleu = import_optional("sacrebleu", "bleu")
        return sacrebleu.sentence_bleu(completion, references, tokenize=self.tokenizer).score / 100

    def compute_split_score(
        self, records: Sequence[PromptRecord], completions: Sequence[str], scores: Sequence[float]
    ) -> float:
        sacrebleu = import_optional("sacrebleu", "bleu")
        reference_streams = list(itertools.zip_longest(*map(self.read_references, records)))
        return sacrebleu.corpus_bleu(completions, reference_streams, tokenize=self.tokenizer, force=True).score / 100
