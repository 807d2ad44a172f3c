"""The one scanner that runs, configs and crash reports share."""

import json

import pytest

from toolkit import _secrets, diagnostics
from toolkit._secrets import MaskedArguments, hide_known, is_secret_setting, known_secrets

KEY = "MadeUp1234567890"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(_secrets, "_remembered", set())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tracker.api_key", "abc"),
        ("db['password']", 12345678),
        ("--hf-token", "anything"),
        ("--use-auth-token", KEY),
        ("token", KEY),
        ("WEATHER_KEY", KEY),
        ("WEATHER_KEY", "3f2a1b4c-0d5e-4f60-8a7b-9c0d1e2f3a4b"),
        ("secrets.tracker", KEY),
    ],
)
def test_a_credential_is_known_by_its_name(key, value):
    assert is_secret_setting(key, value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pad_token", "endoftext50256"),
        ("tokenizer.image_token", "image00001"),
        ("token", "[unused1234]"),
        ("client_token_limit", "4000"),
        ("SORT_KEY", "length"),
        ("TEXT_KEY", "transcript"),
        ("DATA_KEY", "librispeech960h"),
        ("MODEL_KEY", "wav2vec2-large-960h-lv60"),
        ("SECRETS_BACKEND", "environment"),
        ("USE_API_KEY", "1"),
        ("--use-auth-token", "train.py"),
        ("api_key", None),
        ("api_key", ""),
        ("api_key", "${oc.env:KEY}"),
        ("secrets.user", "trainer"),
        ("APPLICATION_CREDENTIALS", __file__),
    ],
)
def test_an_ordinary_setting_is_no_credential(key, value):
    assert not is_secret_setting(key, value)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("api_key=@", "api_key"),
        ("+tracker.api_key=@", "+tracker.api_key"),
        ("--api-key=@", "--api-key"),
        ("--api-key @", "--api-key"),
        ("db=postgres://me:@\0host.invalid/runs", "db"),
        ("--db postgres://me:@\0host.invalid/runs", "--db"),
        ("https://host.invalid/data?token=@", ""),
        ("db={'password':'@'}", "db"),
        ("--sbatch export=API_KEY=@", "export"),
    ],
)
def test_a_command_line_is_split_into_its_mask_and_its_secrets(command, name):
    def words(secret):
        return ["train.py", *command.replace("@", secret).replace("\0", "@").split(), "lr=1"]

    masked = MaskedArguments(words(KEY))
    assert masked.shown == words("<hidden>")
    assert masked.secrets == [KEY]
    assert masked.names == {len(masked.shown) - 2: name}


def test_a_secret_is_found_as_the_program_gets_it():
    assert MaskedArguments([f"api_key='{KEY}'"]).secrets == [KEY]
    assert {"first1", "second2"} < set(MaskedArguments(["api_key=first1,second2"]).secrets)
    assert MaskedArguments(["db={user: me, password: hunter}"]).secrets == ["hunter"]
    assert MaskedArguments([f"api_key={KEY}", f"copy={KEY}"]).names == {0: "api_key", 1: "copy"}


def test_an_ordinary_command_line_stays(monkeypatch):
    monkeypatch.setenv("SORT_KEY", "length")
    words = ["--api-key", "--sort", "length", "pad_token=<pad>", "api_key=None", "use_api_key=1"]
    masked = MaskedArguments(words)
    assert (masked.shown, masked.secrets, masked.names) == (words, [], {})


def test_of_a_url_in_the_environment_only_the_password_is_secret(monkeypatch):
    monkeypatch.setenv("DATABASE", f"postgres://me:{KEY}@host.invalid")
    assert KEY in known_secrets()
    assert hide_known(f"host.invalid refused {KEY}") == "host.invalid refused <hidden>"


def test_a_remembered_secret_is_hidden_in_every_spelling_and_in_reports():
    secret = 'pä"ss\\word'
    _secrets.remember([secret, "hidden", "1"])
    text = f"1 {secret} {secret!r} {json.dumps(secret)}"
    assert hide_known(text) == "1 <hidden> '<hidden>' \"<hidden>\""
    last_line = diagnostics.capture(ValueError(f"no {secret}")).text().splitlines()[-1]
    assert last_line == "ValueError: no <hidden>"
