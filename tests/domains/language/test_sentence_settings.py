"""Reading a sentence-transformers model's settings while the hub is unreachable."""

from unittest import mock

import pytest
from huggingface_hub import constants, errors

from trainer_cli.domains.language.embedding.settings import SentenceSettings, load_sentence_settings
from trainer_cli.errors import InputError

COMMIT = "0" * 40


@pytest.fixture
def offline_model_cache(tmp_path, monkeypatch):
    """Return the hub's cache directory for `owner/model`, which has a snapshot without `modules.json`."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    directory = tmp_path / "models--owner--model"
    (directory / "snapshots" / COMMIT).mkdir(parents=True)
    (directory / "refs").mkdir()
    (directory / "refs/main").write_text(COMMIT)
    return directory


def test_uncached_modules_file_is_an_error(offline_model_cache):
    with pytest.raises(InputError, match=r"whether 'owner/model' has modules\.json"):
        load_sentence_settings("owner/model", None)


def test_modules_file_that_is_cached_as_missing_returns_the_defaults(offline_model_cache):
    (offline_model_cache / ".no_exist" / COMMIT).mkdir(parents=True)
    (offline_model_cache / ".no_exist" / COMMIT / "modules.json").touch()
    assert load_sentence_settings("owner/model", None) == SentenceSettings()


def test_http_404_from_a_mirror_returns_the_defaults(offline_model_cache, monkeypatch):
    error = errors.LocalEntryNotFoundError("The file cannot be located.")
    error.__cause__ = errors.HfHubHTTPError("Not Found", response=mock.Mock(status_code=404, headers={}))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=error))
    assert load_sentence_settings("owner/model", None) == SentenceSettings()
