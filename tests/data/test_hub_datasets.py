"""Sources whose `path` is a data set on the Hugging Face hub."""

import json
from pathlib import Path

import pytest
from helpers import assert_same_run, generate_customer_rows, load_test_config, run_training, write_rows
from hub_server import DATASET_URL, MockHub


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants

    server = MockHub()
    monkeypatch.setenv("TRAINER_OUTAGE_SECONDS", "1")
    monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
    # The library reads the variable once, when it is imported.
    download_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.endpoint)
    assert download_template.startswith(server.endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", download_template)
    monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):  # Ignore the environment's timeouts.
        monkeypatch.setattr(constants, name, 10)
    yield server
    server.shutdown()
    server.server_close()


def encode_documents(word, document_count=30):
    return "".join(json.dumps({"text": f"{word} number {index}."}) + "\n" for index in range(document_count)).encode()


def test_resume_reads_the_commit_that_the_run_started_with(hub, gpt_config):
    source = f"data.train.path={DATASET_URL}/data/*.jsonl"
    hub.add_commit({"data/part.jsonl": encode_documents("first")})
    run_training(source, save_dir="uninterrupted")
    run_training(source, "train.max_steps=1", save_dir="resumed")
    hub.add_commit({"data/part.jsonl": encode_documents("second")})
    run_training(source, save_dir="resumed")
    assert_same_run("resumed", "uninterrupted")


def test_restart_reads_the_latest_commit(cli, hub, gpt_config):
    arguments = ("train", f"data.train.path={DATASET_URL}/part.jsonl", "train.max_steps=1")
    hub.add_commit({"part.jsonl": encode_documents("first")})
    cli(*arguments)
    commit = hub.add_commit({"part.jsonl": encode_documents("second")})
    cli(*arguments, "--restart")
    assert f"@{commit}/part.jsonl" in Path("run/config.yaml").read_text()


def test_init_writes_the_commit_and_skips_the_dataset_card(cli, hub):
    table = Path(write_rows("table.csv", generate_customer_rows())).read_bytes()
    commit = hub.add_commit({"README.md": b"# Customers", ".gitattributes": b"", "data/customers.csv": table})
    cli("init", DATASET_URL, "--target=label")
    assert load_test_config().data.train.options["path"] == f"{DATASET_URL}@{commit}"


def test_large_file_is_downloaded_once(cli, hub):
    hub.add_commit({"part.jsonl": encode_documents("x" * 10_000)})
    for name in ("first.yaml", "second.yaml"):
        cli("init", f"{DATASET_URL}/part.jsonl", "--output", name)
    assert hub.download_count == 1


def test_directory_with_several_splits_is_rejected(cli, hub):
    hub.add_commit({f"data/{split}-00000-of-00001.jsonl": encode_documents(split) for split in ("train", "test")})
    assert "/data/train*" in cli("init", DATASET_URL, code=2).err
    assert not hub.download_count


def test_denied_download_is_not_retried(cli, hub):
    hub.add_commit({"a.jsonl": encode_documents("first")})
    hub.is_gated = True
    assert "read permission" in cli("init", f"{DATASET_URL}/a.jsonl", code=2).err


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("hf://datasets/owner/missing/a.jsonl", "HF_TOKEN"),
        (f"{DATASET_URL}@v2/a.jsonl", "no revision 'v2'"),
        (f"{DATASET_URL}/b.jsonl", "no files at"),
        ("hf://datasets/corpus", "OWNER/NAME"),
    ],
)
def test_invalid_url_is_rejected(cli, hub, url, expected):
    hub.add_commit({"a.jsonl": encode_documents("first")})
    assert expected in cli("init", url, code=2).err
