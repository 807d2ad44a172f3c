import collections
import dataclasses
import os
import types

import pytest

from toolkit import ToolkitError, diagnostics

SECRET = "f3a9" + "c07e51d24b68a1c9e0d7"


@pytest.mark.parametrize(
    "name",
    [
        "password",
        "db_passwd",
        "apiKey",
        "OPENAI_API_KEY",
        "api_key_backup",
        "hf_token",
        "GITHUB_TOKEN",
        "token",
        "some_token",
        "AWS_SECRET_ACCESS_KEY",
        "client_secret",
        "credentials",
        "private_key",
        "auth",
    ],
)
def test_a_credential_is_hidden_by_its_name(shown, name):
    assert shown(SECRET, name) == "<hidden>"


@pytest.mark.parametrize(
    "name",
    [
        "token",
        "tokens",
        "num_tokens",
        "eos_token",
        "tokenizer",
        "key",
        "cache_key",
        "keys",
        "author",
        "password_file",
        "TOKENIZERS_PARALLELISM",
        "PWD",
        "forward_pass",
    ],
)
def test_words_of_the_trade_are_not(shown, name):
    assert shown("layers.11.q_proj", name) == "'layers.11.q_proj'"


@pytest.mark.parametrize(
    "value",
    [
        {"token": "hunter2-48"},
        {"pwd": "hunter"},
        ["curl", "--token", "hunter123"],
        "https://host.invalid/data?page=2&token=hunter",
    ],
)
def test_a_credential_need_not_look_random(shown, value):
    assert "hunter" not in shown(value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("eos_token", "endoftext50256"), ("best_token", "word-123"), ("signature", "f32[128,256]")],
)
def test_a_value_with_digits_need_not_be_a_credential(shown, name, value):
    assert shown(value, name) == repr(value)


def test_short_and_nested_credentials_are_hidden_in_a_message(report):
    names = {"password": "pw123", "credentials": {"user": "trainer", "value": SECRET}}
    text = report("raise OSError(' '.join([password, *credentials.values()]))", names)
    assert text.endswith("OSError: <hidden> trainer <hidden>\n")


def test_a_url_without_a_password_stays(shown):
    assert shown("http://host.invalid:80/@page") == "'http://host.invalid:80/@page'"


def test_a_missing_credential_is_shown_because_it_may_be_the_bug(shown):
    assert [shown(None, "api_key"), shown("", "api_key")] == ["None", "''"]


@dataclasses.dataclass
class Account:
    api_key: str


class Client:
    def __init__(self):
        self._password = SECRET

    def __repr__(self):
        return f"Client({self._password})"


class Masked(str):
    def __repr__(self):
        return "<hidden>"


@pytest.mark.parametrize(
    "value",
    [
        {"tracker": [{"api_key": SECRET}]},
        {b"X-Api-Key": SECRET.encode()},
        Account(SECRET),
        Client(),
        Masked(SECRET),
        types.SimpleNamespace(secret=SECRET),
        types.MappingProxyType({"password": SECRET}),
        collections.namedtuple("Login", "user password")("me", SECRET),
        [("Authorization", SECRET)],
        ["train.py", "--hf-token", SECRET],
        {"auth": ("me", SECRET)},
        f"train.py --api-key {SECRET} --lr 1",
        f"mysql://me:a@b/{SECRET}@db.invalid/runs",
        f"redis://:{SECRET}@db.invalid",
        f"https://{SECRET}@git.invalid/repo",
        f"key_url='https://host.invalid/data?page=2&token={SECRET}'",
        f'{{"password": "{SECRET}"}}',
        f"host=db password={SECRET}".encode(),
        f"Bearer {SECRET}",
        f"hf_{SECRET}",
        "x" * 370 + f"s3://me:{SECRET}@bucket.invalid",
        OSError(f"postgresql://me:{SECRET}@db.invalid"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_credential_is_hidden_inside_other_values(shown, value):
    text = shown(value)
    assert "<hid" in text
    assert SECRET[:6] not in text


def test_a_credential_is_hidden_wherever_else_it_turns_up_in_every_form(failure, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", SECRET[::-1])
    error = failure(
        """
        def send(value, padded, other):
            with context(header=value):
                error = OSError(f"refused {value} and {other}", len(padded))
                error.add_note(value)
                raise error from ValueError([padded])

        def connect(password):
            send(password, "x" * 390 + password, os.environ["WANDB_API_KEY"])

        connect(*arguments)
        """,
        arguments=[SECRET],
        context=diagnostics.context,
        os=os,
    )
    report = diagnostics.capture(error)
    for form in (report.text(), report.text(color=True), report.html(), report.to_json()):
        assert SECRET[:6] not in form
        assert SECRET[::-1] not in form
        assert "refused" in form


def test_a_literal_credential_is_hidden_in_source_and_the_mark_moves_with_it(report):
    text = report(f'dict(password="{SECRET}", api_key=key, n=1 / 0)', {"key": None})
    assert (
        '    dict(password="<hidden>", api_key=key, n=1 / 0)\n'
        "                                             ^^^^^\n"
    ) in text


def test_users_add_patterns_for_names_and_for_values(shown):
    assert shown({"Badge": 1234}, secret_names=["^badge$"]) == "{'Badge': <hidden>}"
    assert shown("patient P-1234", secret_values=r"P-\d+") == "'patient <hidden>'"
    with pytest.raises(ToolkitError, match="not a regular expression"):
        shown(1, secret_names=["("])
