"""Reading tags and spans, aligning them to subwords, and recognizing such data in `init`."""

import gzip
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from entity_data import generate_sentences, write_conll, write_tagger, write_tagger_config
from helpers import assert_resumes_exactly, build_test_runner, concatenate_batches, load_test_config, write_rows
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities
from tiny_encoders import write_records

from trainer_cli.domains.language.entities.columns import EntityColumns, detect_columns
from trainer_cli.domains.language.entities.conll import is_conll_file
from trainer_cli.domains.language.entities.documents import AnnotationParser
from trainer_cli.domains.language.entities.rows import WORD_NUMBERS_FIELD, iterate_windows
from trainer_cli.domains.language.entities.source import TaggedTextSource
from trainer_cli.domains.language.entities.tags import TagSet
from trainer_cli.domains.language.list_cells import parse_list_cell
from trainer_cli.errors import InputError

TEXT = "Bo Li met Ada"
ENTITIES = [("Bo Li", "PER"), ("Ada", "PER")]
TOKENS = TEXT.split()
TAGS = ["B-PER", "I-PER", "O", "B-PER"]
SPANS = [[0, 5, "PER"], [10, 13, "PER"]]


@pytest.fixture
def tagger(shared_directory):
    shared_directory("taggers", lambda: [write_tagger(), write_tagger("roberta", "roberta")])


def read_entities(path, **options):
    documents = TaggedTextSource(Path(path), **options).documents
    return [(row.text, [(row.text[start:end], label) for start, end, label in row.spans]) for row in documents]


def decode_targets(text, spans, tokenizer="tiny", **options):
    """Return the spans that the targets of all windows encode, as a prediction would decode them."""
    source = TaggedTextSource(Path(write_records([{"text": text, "spans": spans}])), tokenizer=tokenizer, **options)
    spec = source.fit(np.arange(1), "raw")
    rows = source.load(spec)
    batch = rows.read_batch(torch.arange(len(rows)))
    is_word = batch[WORD_NUMBERS_FIELD] > 0
    offsets = rows.tokenized_documents[0].word_offsets[batch[WORD_NUMBERS_FIELD][is_word].numpy() - 1]
    tag_set = TagSet.from_spec(spec)
    entities = zip(*tag_set.find_entities(batch["target"][is_word].numpy()), strict=True)
    return [
        [offsets[first_token, 0], offsets[last_token, 1], tag_set.labels[label]]
        for first_token, last_token, label in entities
    ]


@given(st.lists(st.sampled_from(["O", *(f"{prefix}-{label}" for prefix in "BIES" for label in "XY")])))
def test_tags_have_the_entities_that_seqeval_finds(tags):
    spans = AnnotationParser().parse_tagged_tokens(["a"] * len(tags), tags, "").spans
    assert [(label, start // 2, end // 2) for start, end, label in spans] == get_entities(tags)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        pytest.param("Bo B-PER\nLi I-PER\nmet O\nAda B-PER", {}, id="iob2"),
        pytest.param("Bo I-PER\nLi I-PER\nmet O\nAda I-PER\n", {}, id="iob1"),
        pytest.param("Bo B-PER\nLi E-PER\nmet O\nAda S-PER\n", {}, id="bioes"),
        pytest.param("Bo B-PER\nLi L-PER\nmet O\nAda U-PER\n", {}, id="bilou"),
        pytest.param("Bo PER\nLi PER\nmet O\nAda PER\n", {"scheme": "io"}, id="io"),
        pytest.param("\ufeffword\ttag\r\nBo\tB-PER\r\nLi\tI-PER \r\nmet\tO\r\nAda\tB-PER\r\n\t\r\n", {}, id="windows"),
        pytest.param(
            "-DOCSTART- -X- O O\n\n# id = 3\nBo N B-NP B-PER\nLi N I-NP I-PER\nmet V B-VP O\nAda N B-NP B-PER\n",
            {},
            id="conll_2003",
        ),
        pytest.param("# a\n1\tBo\tB-PER\t-\n2\tLi\tI-PER\t-\n3\tmet\tO\t-\n4\tAda\tB-PER\t-\n", {}, id="numbered"),
        pytest.param("# id 7\tdomain=en\nBo _ _ B-PER\nLi _ _ I-PER\nmet _ _ O\nAda _ _ B-PER\n", {}, id="multiconer"),
        pytest.param("B-PER\tBo\nI-PER\tLi\nO\tmet\nB-PER\tAda\n", {}, id="leading_tags"),
        pytest.param("Bo PER-B\nLi PER-I\nmet O\nAda PER_B\n", {"scheme": "suffix"}, id="suffix"),
        pytest.param('"Bo"\t"B-PER"\n"Li"\t"I-PER"\n"met"\t"O"\n"Ada"\t"B-PER"\n', {}, id="all_quoted"),
    ],
)
def test_conll_variants_have_the_same_entities(content, options):
    Path("data.txt").write_bytes(content.encode())
    assert read_entities("data.txt", **options) == [(TEXT, ENTITIES)]


@pytest.mark.parametrize("content", ["Bo PER-B\nLi PER-I\nmet O\n", '"Bo" "B-PER"\n"met" "O"\n'])
def test_text_file_with_suffix_tags_or_quoted_tags_is_conll(content):
    Path("data.txt").write_text(content)
    assert is_conll_file(Path("data.txt"), "utf-8")


@pytest.mark.parametrize(
    ("fields", "options", "expected"),
    [
        (['""""', '"5"""', "a"], {}, '" 5" a'),
        (['""""', '"5"""', "a"], {"quote": False}, '"""" "5""" a'),
        (['"', '""""', "a"], {}, '" """" a'),
        (['"a"', '""', "a"], {}, '"a" "" a'),
        (['"a"', "a"], {"quote": True}, "a a"),
    ],
)
def test_conll_tokens_are_unquoted_only_if_the_file_has_csv_quoting(fields, options, expected):
    Path("data.conll").write_text("".join(f"{field}\tO\n" for field in fields))
    assert read_entities("data.conll", **options) == [(expected, [])]


def test_ner_annotator_export_is_read_without_its_skipped_texts(cli, tagger):
    example = [TEXT, {"entities": SPANS}]
    Path("data.json").write_text(json.dumps({"classes": ["PER"], "annotations": [example, None, example, example]}))
    assert read_entities("data.json") == [(TEXT, ENTITIES)] * 3
    result = cli("init", "data.json", "--model=tiny")
    assert "PER (6)" in result.out
    assert "Skipped 1 row" in result.err


def test_conll_token_that_starts_with_a_hash_is_not_a_comment():
    Path("data.conll.gz").write_bytes(gzip.compress(b"#\tO\n#Rome\tB-LOC\n\n#Rome\tB-LOC\n"))
    assert [text for text, _ in read_entities("data.conll.gz")] == ["# #Rome", "#Rome"]


@pytest.mark.parametrize("content", ["Yesterday I left\n", "Then I go\nNow I see\n", "Type O\nA blood type O\n"])
def test_prose_with_words_that_resemble_tags_is_not_conll(content):
    Path("data.txt").write_text(content)
    assert not is_conll_file(Path("data.txt"), "utf-8")


def test_word_scheme_makes_each_word_an_entity():
    Path("data.conllu").write_text("1-2\tdu\t_\t_\n1\tde\tde\tADP\n2\tle\tle\tADP\n")
    assert read_entities("data.conllu", tag_column=4, scheme="word") == [("de le", [("de", "ADP"), ("le", "ADP")])]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("met", "line 31: expected 2 columns"),
        ("met PER", "line 31: the tag 'PER'.*scheme: io"),
        ("met PER-B", "line 31: the tag 'PER-B'.*scheme: suffix"),
    ],
)
def test_invalid_conll_line_error_has_line_number(line, message):
    Path("data.conll").write_text("Ada B-PER\n" * 30 + line)
    with pytest.raises(InputError, match=message):
        read_entities("data.conll")


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"tokens": TOKENS, "tags": TAGS}, {}),
        ({"tokens": TOKENS, "ner_tags": [1, 2, 0, 1]}, {"tag_names": ["O", "B-PER", "I-PER"]}),
        ({"a": TEXT, "b": " ".join(TAGS)}, {"tokens": "a", "tags": "b"}),
        ({"text": TEXT, "label": [[10.0, 13.0, "PER"], [0, 6, "PER"], [10, 13, "PER"]]}, {}),
        ({"text": TEXT, "spans": [[0, 5, "PER"], [3, 9, "X"], [10, 13, "PER"]]}, {"ignore_labels": ["X"]}),
        (
            {
                "text": TEXT,
                "spans": [{"start": 0, "end": 5, "labels": ["PER"]}, {"start": 10, "end": 13, "type": "PER"}],
            },
            {},
        ),
    ],
)
def test_table_layouts_have_the_same_entities(row, options):
    assert read_entities(write_records([row]), **options) == [(TEXT, ENTITIES)]


@pytest.mark.parametrize("name", ["document", "sentence", "data"])
def test_column_of_identifiers_is_not_the_text_to_predict(name):
    assert detect_columns([name, "tokens"], EntityColumns(), is_labelled=False) == EntityColumns(tokens="tokens")


def test_python_list_literals_in_csv_are_parsed():
    write_rows("data.csv", [["tokens", "tags"], [TOKENS, TAGS]])
    assert read_entities("data.csv") == [(TEXT, ENTITIES)]


def test_numpy_lists_without_commas_are_not_concatenated():
    write_rows("data.csv", [["tokens", "tags"], [np.array(TOKENS), np.array(TAGS)]])
    assert read_entities("data.csv") == [(TEXT, ENTITIES)]


@given(st.lists(st.text("a1 ,'\"\\[]\né😀"), max_size=40) | st.lists(st.integers(0, 200), max_size=40))
def test_numpy_list_round_trips(values):
    assert parse_list_cell(str(np.array(values))) == values


def build_label_studio_task(*span_lists, **fields):
    annotations = [
        {"result": [{"value": {"start": start, "end": end, "labels": [label]}} for start, end, label in spans]} | fields
        for spans in span_lists
    ]
    return {"id": 1, "data": {"text": TEXT, "source": "news"}, "annotations": annotations}


@pytest.mark.parametrize(
    "records",
    [
        pytest.param([{"data": TEXT, "label": SPANS}], id="doccano"),
        pytest.param([[TEXT, {"entities": SPANS}]], id="spacy_example"),
        pytest.param([{"text": TEXT, "ents": SPANS, "tokens": [{"id": 0}]}], id="spacy_doc"),
        pytest.param(
            [
                build_label_studio_task(SPANS, SPANS[::-1]),
                build_label_studio_task(),
                build_label_studio_task([], was_cancelled=True),
            ],
            id="label_studio",
        ),
        pytest.param(
            [{"text": TEXT, "spans": SPANS, "answer": answer} for answer in ("reject", "accept", "ignore")],
            id="prodigy",
        ),
    ],
)
def test_annotation_tool_export_has_only_the_accepted_entities(cli, tagger, records):
    Path("data.json").write_text(json.dumps(records * 3))
    assert read_entities("data.json") == [(TEXT, ENTITIES)] * 3
    source = TaggedTextSource(Path("data.json"), tokenizer="tiny")
    (rows,) = source.load_unlabelled_rows(source.fit(np.arange(3), "raw"))
    assert [document.text for document in rows.documents] == [TEXT] * 3 * len(records)
    cli("init", "data.json", "--model=tiny")
    assert load_test_config().task.type == "token_classification"


def test_groups_omit_rejected_rows():
    answers = ["reject", "accept", "accept"]
    records = [{"text": TEXT, "spans": SPANS, "answer": answer, "site": answer} for answer in answers]
    first_key, second_key = TaggedTextSource(Path(write_records(records))).population("raw").groups("site")
    assert first_key == second_key


def test_label_studio_annotations_that_differ_are_an_error():
    with pytest.raises(InputError, match="data row 1: its 2 annotations have different spans"):
        read_entities(write_records([build_label_studio_task(SPANS, SPANS[:1])]))


def test_init_recognizes_python_tuples_as_spans(cli, tagger):
    write_rows("data.csv", [["text", "entities"], *[[TEXT, list(map(tuple, SPANS))]] * 3])
    assert "PER (6)" in cli("init", "data.csv", "--model=tiny").out


def test_init_asks_for_the_sentence_column_of_single_tokens(cli):
    write_rows("data.csv", [["words", "labels"], *zip(TOKENS, TAGS, strict=True)])
    assert "Set `sentence`" in cli("init", "data.csv", code=2).err


def test_rows_of_single_tokens_are_grouped_by_sentence():
    rows = [*zip(["s1", "", "", ""], TOKENS, TAGS, strict=True), ["s2", "NA", "O"]]
    write_rows("data.csv", [["Sentence #", "Word", "Tag"], *rows])
    assert read_entities("data.csv") == [(TEXT, ENTITIES), ("NA", [])]


def test_spaces_after_separators_change_neither_tokens_nor_sentences():
    Path("data.csv").write_text("word, tag, sentence\nBo, B-PER, 1\n Li, I-PER, \nmet, O, \nAda, B-PER,1\n")
    assert read_entities("data.csv") == [(TEXT, ENTITIES)]


def test_composed_and_decomposed_labels_are_equal():
    Path("data.conll").write_text("Bo B-\u00e9\nLi I-e\u0301\n", encoding="utf-8")
    assert read_entities("data.conll") == [("Bo Li", [("Bo Li", "\u00e9")])]


def test_rows_of_single_tokens_require_a_sentence_column():
    write_rows("data.csv", [["word", "tag"], *zip(TOKENS, TAGS, strict=True)])
    with pytest.raises(InputError, match="one token in each row"):
        read_entities("data.csv")


def test_integer_tags_are_decoded_with_parquet_metadata():
    import pyarrow as pa
    from pyarrow import parquet

    features = {"ner_tags": {"feature": {"names": ["O", "B-PER", "I-PER"], "_type": "ClassLabel"}, "_type": "List"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pa.table({"tokens": [TOKENS], "ner_tags": [[1, 2, 0, 1]]}, metadata=metadata), "data.parquet")
    assert read_entities("data.parquet") == [(TEXT, ENTITIES)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": TOKENS, "tags": TAGS[1:]}, "4 tokens but 3 tags"),
        ({"tokens": TOKENS, "tags": [1, 2, 0, 1]}, "tag_names"),
        ({"text": TEXT, "spans": [[0, 5, "PER"], [3, 9, "LOC"]]}, "overlap"),
        ({"text": TEXT, "spans": [[10, 14, "PER"]]}, "outside the 13 characters"),
        ({"text": TEXT, "spans": [{"start": 0, "end": 2, "label": "PER", "text": "Li"}]}, "text='Li'"),
        ({"text": TEXT, "spans": [[0.5, 2, "PER"]]}, "integer start"),
        ({"text": TEXT, "spans": [[0, 5, "PER"], [10, 13, "per"]]}, "'per' is also spelled 'PER'"),
        ({"tokens": TOKENS, "tags": ["B-PER", "I-Per", "O", "O"]}, "'Per' is also spelled 'PER'"),
    ],
)
def test_invalid_row_error_has_row_number(row, message):
    with pytest.raises(InputError, match=f"data row 1: .*{message}"):
        read_entities(write_records([row]))


def test_span_inside_a_word_is_an_error_that_names_the_row(tagger):
    with pytest.raises(InputError, match=r"data row 1: the span \[10, 12, 'PER'\] \('Ad'\).*'Ada'"):
        decode_targets(TEXT, [[10, 12, "PER"]])


def test_subword_unit_accepts_a_span_inside_a_word(tagger):
    spans = [[2, 3, "DOSE"], [3, 5, "UNIT"]]
    assert decode_targets("a 5mg", spans, unit="subword") == spans


@pytest.mark.parametrize("tokenizer", ["tiny", "roberta"])
@pytest.mark.parametrize("max_length", [4, 9, 128])
def test_windows_preserve_all_entities(tagger, tokenizer, max_length):
    text = "A  (Acme Inc.) [SEP] </s>\r\nin 😀 Zoë's\u200b 北京市 Ada Ada"
    names = [("A", 0), ("Acme Inc.", 0), ("SEP", 0), ("Zoë", 0), ("北京", 0), ("Ada", 0), ("Ada", len(text) - 3)]
    spans = [[text.index(name, start), text.index(name, start) + len(name), "X"] for name, start in names]
    assert decode_targets(text, spans, tokenizer, max_length=max_length) == spans


@given(st.integers(0, 60), st.integers(1, 12), st.integers(0, 11))
def test_window_cores_partition_the_tokens_with_context_on_both_sides(token_count, step, overlap):
    capacity = step + overlap
    windows = list(iterate_windows(token_count, capacity, overlap))
    assert [token for _, start, end in windows for token in range(start, end)] == list(range(token_count))
    for start, core_start, core_end in windows:
        assert start <= max(0, core_start - overlap // 2)
        assert start + capacity >= min(token_count, core_end + overlap // 2)


@pytest.mark.parametrize("marker", ["-DOCSTART- O", "# newdoc id = 1"])
def test_sentences_of_one_conll_document_stay_in_one_split(marker):
    Path("data.conll").write_text("".join(f"{marker}\n\na{index} O\n\nb{index} O\n\n" for index in range(12)))
    keys = TaggedTextSource(Path("data.conll")).population("raw").duplicate_keys()
    assert keys[::2].tolist() == keys[1::2].tolist()
    assert len(set(keys)) == 12


def test_init_assigns_files_to_splits_by_name(cli, tagger):
    Path("data").mkdir()
    Path("data/README.md").write_text("Named entities")
    for seed, name in enumerate(["eng.train", "eng.testa", "eng.testb"]):
        write_conll(generate_sentences(seed=seed), f"data/{name}")
    cli("init", "data", "--model=tiny")
    paths = {
        split: Path(source.options["path"]).name for split, source in load_test_config().data.get_sources().items()
    }
    assert paths == {"train": "eng.train", "val": "eng.testa", "test": "eng.testb"}


@pytest.mark.parametrize(
    ("row", "arguments"),
    [
        ({"tokens": TOKENS, "ner_tags": TAGS}, []),
        ({"words": TOKENS, "gold": TAGS}, ["--task=token_classification", "--target=gold"]),
        ({"text": TEXT, "entities": [[0, 5, "PER"]]}, []),
    ],
)
def test_init_recognizes_table(cli, tagger, row, arguments):
    cli("init", write_records([row] * 3), "--model=tiny", *arguments)
    assert load_test_config().task.type == "token_classification"


def test_init_freezes_the_token_embeddings_and_raises_the_learning_rate_of_the_head(cli, tagger):
    write_conll(generate_sentences())
    cli("init", "train.conll", "--model=tiny")
    config = load_test_config()
    assert config.train.freeze == ["bert.embeddings.word_embeddings.*"]
    assert [(group.match, group.lr) for group in config.optimizer.groups] == [("classifier.*", 0.003)]
    assert config.optimizer.lr == 0.0001
    assert config.data.sampler is None


def test_init_spreads_texts_without_entities_over_several_epochs(cli, tagger):
    write_conll(generate_sentences(8) + [(["in", str(index)], ["O", "O"]) for index in range(30)])
    cli("init", "train.conll", "--model=tiny")
    loader = build_test_runner("data.val_fraction=null", "hooks.checkpoint.monitor=null").train_dataloader
    epochs = [concatenate_batches(loader.iterate_batches(epoch), "id").tolist() for epoch in range(3)]
    assert Counter(index for ids in epochs for index in ids) == {index: 3 if index < 8 else 1 for index in range(38)}
    assert_resumes_exactly("train.num_passes=3", stops=(2,))


def test_init_does_not_read_class_labels_as_spans(cli):
    cli("init", write_records([{"text": f"a b {index}", "label": "xy"[index % 2]} for index in range(40)]))
    assert load_test_config().data.train.type == "table"


def test_label_that_only_validation_has_is_an_error(cli, tagger):
    write_conll(generate_sentences())
    write_conll([(["a"], ["B-NEW"])], "val.conll")
    write_tagger_config(val_fraction=None, val={"type": "tagged_text", "path": "val.conll"})
    assert "val.conll, line 1: the model has the labels LOC, PER, but not NEW" in cli("train", code=2).err


def test_inspect_shows_entities_in_colour(cli, tagger, monkeypatch):
    write_conll([(TOKENS, TAGS)])
    write_tagger_config({"max_length": 32}, val_fraction=None)
    assert "[Bo Li PER] met [Ada PER]" in cli("inspect").out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[1;36m[Ada PER]" in cli("inspect").out
