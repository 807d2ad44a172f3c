"""Recognising credentials, for everything that writes a user's values into a message or a file.

A credential is recognised by its name (`api_key`) or by its form (a URL's password). Once seen
that way, it is *known*, and can be hidden wherever else it turns up.

The patterns are compiled at first use, which keeps the import cheap. The process that writes a
run's log loads this file alone, so it imports nothing of the toolkit.
"""

from __future__ import annotations

import functools
import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence

    Span = tuple[int, int]

HIDDEN = "<hidden>"

_SERVICES = (
    "access|admin|api|app|auth|aws|azure|bearer|bot|ci|client|comet|csrf|deploy|discord|gcp|gh|"
    "github|gitlab|hf|hub|huggingface|jwt|mlflow|neptune|npm|oauth|private|pypi|refresh|secret|"
    "security|service|session|slack|telegram|tracking|vault|wandb"
)
_KEY_OWNERS = (
    "access|account|admin|anthropic|api|app|auth|aws|client|deploy|encryption|hmac|licen[cs]e|"
    "master|openai|private|secret|signing|ssh|storage|subscription|wandb"
)
_SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase|code)s?|secrets?|credentials?|authorization|api_?keys?"
    r"|(?:^|_)(?:creds|cookies?|\w+_pwd|(?:db|smtp|ftp|admin|user)_pass"
    rf"|(?:{_SERVICES})_?token|(?:{_KEY_OWNERS})_?keys?))(?![a-z])"
    # `password_file` and `api_key_name` only say where a credential is.
    r"(?!.*_(?:file|path|dir|name|env|var|url|type|len|length|size|count|prompt|required"
    r"|mode|backend|provider|source|enabled|policy|dim|limit|budget|timeout)s?$)"
)
# In ML code these are as often a piece of text, so the value decides.
_DOUBTFUL_NAME = r"(?:^|_)(?:token|bearer|auth|pwd|pw|pass|sig|signature)[_\d]*$"
_VOCABULARY_NAME = (
    r"(?:^|_)(?:[bes]os|eo[dt]|pad|padding|unk|unknown|sep|separator|cls|mask|blank|start|end|stop"
    r"|next|last|special|placeholder|prefix|suffix|image|audio|video|speaker|lang|language)_token$"
)
_KEY_NAME = r"(?:^|_)(?<!sort_)(?<!cache_)(?<!public_)key$"
_SWITCH_NAME = r"^_*(?:use|no|with|without|enable|disable|require|ask|skip|has|is)_"
_RANDOM_KEY = (
    r"[A-Za-z\d]{32,200}|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"
    r"|[\w+/-]*?(?=(?:[A-Za-z]*\d){4})(?=\d*[A-Za-z])[A-Za-z\d]{16}[\w+/=-]*"
)
_RANDOM_WORD = r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{10}|[A-Za-z\d]{24}"
_MADE_UP_WORD = r"(?=.*[A-Za-z])(?=(?:.*?\d){3})[\w!#$%&*+.=@-]{7,}"  # Such as `hunter2-48`.

_HINTS = r"pass|secret|cred|auth|bearer|cookie|pw|token|key|sig"
_ASSIGNMENT = (
    rf"(?i)(?<![\w-])(?P<name>[\w-]{{0,60}}?(?:{_HINTS})[\w-]{{0,20}}+)"
    r"""(?P<sign>\\?["']?\]?(?:: \w+)? *(?:==?|:) *| (?=[^-]))"""
    r"""(?:(?P<quote>b?\\?["'])(?P<quoted>[^"'\n]+?)(?=\\?["'\n]|$)"""
    r"""|(?P<bare>[^\s"'&,;()\[\]{}<>]+))"""
)
# Other ways to give a name its value: `ENV NAME x`, `<name>x<`, `getenv("NAME", "x")`, `login x`.
_NAME_THEN_WORD = (
    rf"(?i)(?P<name>(?:{_HINTS}|login)[\w-]{{0,20}}+)"
    r"(?:\W?\n +value: \W?| --?[a-z]+ |[^\w\n/.]{1,12}?)(?P<word>\w[\w+/=.-]{9,})"
)
# A line of a `.env`, YAML, INI or shell file. Its value may have any characters.
_SETTING_LINE = (
    r"(?m)^[ \t#;-]*+(?:(?:export|set|ENV|ARG) +)?(?P<name>[\w.-]++)[ \t]*+[:?]?[:=][ \t]*+"
    r"""(?:"(?P<double>(?:[^"\\\n]|\\.)++)"|'(?P<single>(?:[^'\n]|'')++)'"""
    r"|(?P<bare>[^\s$|>\[{#](?:(?![ \t](?:[ \t]?#|[\w-]+=|\\)|\r).)*))"
)
_YAML_BLOCK = (
    r"(?m)^(?P<indent> *+)(?P<name>[\w-]++): *+[|>]?[-+]?\r?\n"
    r"(?=(?P<block>(?:(?P=indent)[ -].*\n?){1,99}))"
)
_CREDENTIALS_FILE = (
    r"(?i)(?:^|[._-])(?:env|envrc|netrc|pgpass|pypirc|npmrc|pem|rsa|ed25519|ecdsa|keys?|token"
    r"|secrets?|credentials?|passwords?)(?:\.(?!py$)\w+)?$"
)

_AFTER_SCHEME = r":/(?:/|(?<=https:/)|(?<=http:/)|(?<=s3:/))"  # A `Path` keeps only one slash.
# A login may be an e-mail address. People leave a password's slashes unescaped, but `host:80/@page`
# and `git@host:repo@tag` have no password, and in Azure's URLs a container stands before the `@`.
_URL_LOGIN = (
    rf"(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs){_AFTER_SCHEME}"
    r"(?P<login>(?:(?!git@)[^/\s:@]++@(?=[\w.-]+:))?[^/\s:@]*)"
    r"""(?::(?!\{)(?P<password>(?!\d+\W)[^\s,]{1,200}|[^/\s"]*))?(?=@)"""
)
_URL_QUERY = rf"""{_AFTER_SCHEME}(?:(?!://)[^\s"'?])*+(\?(?:[^\s"'<>]|<hidden>)++)"""
_QUERY_PARAMETER = r"(?<=[?&#;])([\w.-]++)=([^&#;,()\[\]{}$<\\]++)"
_SECRET_PARAMETER = r"(?i)token|auth|sig|(?:rl|resource|auth)?key|(?:x-\w+-)?signature"
_DOUBTFUL_PARAMETER = r"(?i)(?:key|token|code|ticket|session|jwt|hmac|pwd|pass)$"
# These say which data it is, however random they look.
_PLAIN_PARAMETER = (
    r"(?i)(?:(?<!session)(?<!session_)id|rev|revision|ref|commit|sha\d*|md5|checksum|digest|version"
    r"|tag|branch|files?|path|name|prefix|dataset|model|config|subset|split|run|date)$"
)
_AUTH_HEADER = (
    r"(?P<told>(?i:authorization)\W{1,6})?\b(?P<scheme>Bearer|Basic|Token) "
    r"(?=[A-Za-z]*[\d_=.-]\w|\w{20})(?P<value>[\w.~+/=-]{8,})"
)
_KNOWN_FORMAT = (
    r"\b(?:hf_[A-Za-z\d]{20,}|sk-[\w-]{20,}|gh[pousr]_[A-Za-z\d]{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z\d]{16}\b|AIza[\w-]{35}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*-----)?"
)
_FORMAT_HINTS = ("hf_", "sk-", "gh", "_pat_", "glpat", "xox", "IA", "AIza", "eyJ", "slack", "-----")

# What a setting holds when it is switched on or off, is left open, or says where to look.
_NO_VALUE = r"(?i)|none|null|true|false|yes|no|on|off|-?\d{1,3}|\?\?\?|\$\{.*\}|<hidden>"
_NO_LITERAL = r"None|True|False|true|false|null|\?\?\?|\$(?:[A-Z_]+\d?)?|-?\d+\.\d+(?:e-?\d+)?"
_SHORTEST = 6  # A shorter credential would be found inside innocent text.
_SHORTEST_MIXED = 4  # Letters with digits are rarer.

_remembered: set[str] = set()
# Arguments of this process that may be credentials. Its run's command, log and crash lack them.
withheld: list[str] = []
# Each is called when more credentials are remembered, with their `spellings`.
listeners: list[Callable[[list[str]], None]] = []


@functools.lru_cache(maxsize=4096)
def _name_matches(pattern: str, name: str) -> bool:
    if not re.search(_HINTS, name.lower()):
        return False
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    return re.search(pattern, snake_case) is not None


def is_secret_name(name: str) -> bool:
    """Tell whether a variable, argument or key of this name holds a credential."""
    return _name_matches(_SECRET_NAME, name[-80:])


def is_secret(name: str, text: str) -> bool:
    """Like `is_secret_name`, and also true for a name such as `token` with a random text."""
    if is_secret_name(name):
        return True
    if text and _name_matches(_DOUBTFUL_NAME, name[-80:]):
        if text.startswith(("/", "<", "[")) or _name_matches(_VOCABULARY_NAME, name[-80:]):
            return False
        is_made_up = name.strip("-_").isalpha() and re.fullmatch(_MADE_UP_WORD, text[:60])
        return name in ("pwd", "pw") or bool(is_made_up or re.search(_RANDOM_WORD, text[:200]))
    return _name_matches(_KEY_NAME, name[-80:]) and bool(re.fullmatch(_RANDOM_KEY, text[:200]))


def is_secret_setting(key: str, value: object) -> bool:
    """Tell whether a setting, flag or environment variable is a credential as a whole.

    `key` is as the user writes it: `db.password`, `db['password']` or `--api-key`. What is shown
    as hidden here cannot be saved, so a switch, a small number or a file's path never counts.
    """
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if not isinstance(value, str | int) or not re.search(_HINTS, key.lower()):
        return False
    text = str(value)
    *parents, name = re.findall(r"[\w-]+", key) or [""]
    if re.fullmatch(_NO_VALUE, text):
        return False
    if _name_matches(_SWITCH_NAME, name):
        name = "token"  # After `--use-auth-token` may come any word.
    is_inside_credentials = has_letters_and_digits(text) and any(map(is_secret_name, parents))
    if not (is_inside_credentials or is_secret(name, text)):
        return False
    return not (os.sep in text and os.path.exists(os.path.expanduser(text)))


def has_letters_and_digits(text: str) -> bool:
    return text.isalnum() and not (text.isalpha() or text.isdigit())


def _looks_random(text: str) -> bool:
    """Tell a generated token from words, which seldom change between cases and digits."""
    for run in re.findall(r"[A-Za-z\d]{10,}", text):
        changes = len(re.findall(r"[a-z](?=[A-Z])|\D(?=\d)|\d(?=\D)", run))
        if changes >= max(4, len(run) / 4) or (changes and sum(map(str.isdigit, run)) >= 10):
            return True
    return False


def redact(text: str, *, is_code: bool = False, known: Sequence[str] | None = None) -> str:
    """Replace the known credentials, and those that their form gives away."""
    # The known ones first: a pattern may take only the start of one, and leave the rest.
    return hide_secrets(hide_known(text, known), is_code=is_code)


def redact_file(name: str, content: bytes, *, is_diff: bool = False) -> bytes:
    """As `redact`, for a copy of one of the user's files, or for the changes to it."""
    text = hide_known(os.fsdecode(content))
    # What is found without a diff's marks is at the same place with them.
    unmarked = re.sub(r"(?m)^[-+]", " ", text) if is_diff else text
    is_code = name.endswith((".py", ".pyi", ".ipynb"))
    spans = _spans(unmarked, is_code)
    if not is_code:
        spans += _secret_settings(unmarked)
    if re.search(_CREDENTIALS_FILE, os.path.basename(name)):
        spans += _random_words(unmarked, 0, len(text))
    found = filter(_looks_random, (text[start:end] for start, end in spans))
    return os.fsencode(hide_known(_without(text, spans), spellings(found)))


def hide_secrets(text: str, *, is_code: bool = False) -> str:
    """Replace the credentials that can be recognised by their form in free text.

    In source code only a literal is a credential: `login(password=password)` stays.
    """
    return _without(text, _spans(text, is_code))


def hide_in_urls(text: str) -> str:
    """Replace the credentials in a message's URLs. `VALUE` stays: it asks the user for one."""
    return _without(text, [(a, b) for a, b in _url_secrets(text) if text[a:b] != "VALUE"])


def _scan(text: str) -> tuple[str, list[str]]:
    """Return the text with its credentials hidden, and those credentials."""
    spans = _spans(text, is_code=False)
    found = dict.fromkeys(text[start:end] for start, end in spans)
    return _without(text, spans), [secret for secret in found if secret != HIDDEN]


def _without(text: str, spans: list[Span]) -> str:
    pieces, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def _spans(text: str, is_code: bool) -> list[Span]:
    """Find the credentials. Each pattern is tried only if a quick search gives it a chance."""
    spans = list(_url_secrets(text)) if ":/" in text else []
    if any(hint in text for hint in _FORMAT_HINTS):
        spans += [match.span() for match in re.finditer(_KNOWN_FORMAT, text)]
    if "Bearer " in text or "Basic " in text or "Token " in text:
        spans += _header_secrets(text)
    if re.search(f"{_HINTS}|login", text.lower()):
        spans += [*_assigned_secrets(text, is_code), *_words_after_names(text)]
    return spans


def _url_secrets(text: str) -> Iterator[Span]:
    for match in re.finditer(_URL_LOGIN, text):
        login, password = match["login"], match["password"]
        if password:
            yield match.span("password")
        is_token = _looks_random(login) or (not password and re.fullmatch(r"[\w-]{20,}", login))
        if is_token and "@" not in login:
            yield match.span("login")
    for url in re.finditer(_URL_QUERY, text):
        for match in re.compile(_QUERY_PARAMETER).finditer(text, *url.span(1)):
            if _is_secret_parameter(*match.groups()):
                yield match.span(2)


def _is_secret_parameter(name: str, value: str) -> bool:
    if re.fullmatch(_SECRET_PARAMETER, name) or is_secret_name(name):
        return value != "%s"
    if re.search(_DOUBTFUL_PARAMETER, name):  # Such as a language's `code`, or a login's.
        return bool(re.search(_RANDOM_WORD, value)) or _looks_random(value)
    return len(value) >= 14 and _looks_random(value) and not re.search(_PLAIN_PARAMETER, name)


def _header_secrets(text: str) -> Iterator[Span]:
    for match in re.finditer(_AUTH_HEADER, text):
        # The other two also begin sentences, as in `Token accuracy=0.93`.
        if match["scheme"] == "Bearer" or match["told"] or _looks_random(match["value"]):
            yield match.span("value")


def _assigned_secrets(text: str, is_code: bool) -> Iterator[Span]:
    pattern, position = re.compile(_ASSIGNMENT), 0
    while match := pattern.search(text, position):
        # A harmless value is searched too: it may be a URL with a credential in its query.
        position = match.end("name")
        if _assigns_secret(match, is_code):
            start, position = match.span("quoted" if match["quote"] else "bare")
            yield start, position


def _assigns_secret(match: re.Match[str], is_code: bool) -> bool:
    name, sign, value = match["name"], match["sign"], match["quoted"] or match["bare"]
    if (sign == " " and not name.startswith("--")) or (is_code and "{" in value):
        return False
    if match["bare"] and (is_code or re.fullmatch(_NO_LITERAL, value)):
        return False
    is_in_query = sign == "=" and match.string.endswith(("?", "&"), 0, match.start())
    if not (is_secret(name, value) or (is_in_query and re.fullmatch(_SECRET_PARAMETER, name))):
        return False
    is_word = match["bare"] and value.rstrip(".").isalpha() and len(value) < 12
    return not (is_word and sign.strip() == ":" and _is_in_a_sentence(match))


def _is_in_a_sentence(match: re.Match[str]) -> bool:
    """Tell `bad password: try again` from `{password: hunter}`, and from a line of YAML."""
    before = match.string[max(0, match.start() - 2000) : match.start()]
    after = match.string[match.end() : match.end() + 1]
    is_key = "_" in match["name"] or re.search(r"\n *\Z", before)
    return before.rfind("{") <= before.rfind("}") and not (is_key and after in ("\n", "\r"))


def _words_after_names(text: str) -> Iterator[Span]:
    pattern, position = re.compile(_NAME_THEN_WORD), 0
    while match := pattern.search(text, position):
        position = match.end("name")
        if _looks_random(match["word"]):
            name = re.split(r"[^\w-]", text[max(0, position - 80) : position])[-1]
            if name == "login" or is_secret_name(name) or _is_variable_for(name, match["word"]):
                yield match.span("word")


def _is_variable_for(name: str, word: str) -> bool:
    return name.isupper() and is_secret(name, word)


def _secret_settings(text: str) -> Iterator[Span]:
    for match in re.finditer(_SETTING_LINE, text):
        group = match.lastgroup or ""
        if is_secret_setting(match["name"], match[group].rstrip(" ,")):
            yield match.span(group)
    for match in re.finditer(_YAML_BLOCK, text):
        if is_secret_name(match["name"]):
            yield from _random_words(text, *match.span("block"))


def _random_words(text: str, start: int, end: int) -> Iterator[Span]:
    words = re.compile(r"[\w+/.-]{10,}=*").finditer(text, start, end)
    return (word.span() for word in words if _looks_random(word[0]))


def secrets_in(key: str, value: object) -> list[str]:
    """Return the credentials that a setting is or holds, such as the password in its URL."""
    if is_secret_setting(key, value):
        return [value.decode("latin-1") if isinstance(value, bytes) else str(value)]
    return _scan(value)[1] if isinstance(value, str) else []


def environment_secrets() -> list[str]:
    """Return the credentials in the environment's variables."""
    return [secret for item in os.environ.copy().items() for secret in in_variable(*item)]


@functools.lru_cache(maxsize=1024)
def in_variable(name: str, value: str) -> list[str]:
    """Return the credentials that a variable of the environment is or holds."""
    # Scanning a long value, such as a shell function or LS_COLORS, would cost each report time.
    return secrets_in(name, value) if len(value) < 1000 or is_secret_name(name) else []


class MaskedArguments:
    """A command line or a list of overrides, split into what may be recorded and what may not."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.shown: list[str] = []  # The arguments, with `HIDDEN` in place of each credential.
        self.secrets: list[str] = []
        self.names: dict[int, str] = {}  # By an argument's index: its key or flag, or "".
        for index, argument in enumerate(arguments):
            flag = arguments[index - 1] if index else ""
            self._add(index, argument, flag if re.fullmatch(r"--?[A-Za-z][\w.-]*", flag) else "")
        # A credential may be given a second time, under a name that does not tell.
        known = spellings([*self.secrets, *known_secrets()])
        for index, shown in enumerate(self.shown):
            name, equals, value = shown.partition("=")
            name, value = (name, value) if equals else ("", shown)
            self.shown[index] = name + equals + hide_known(value, known)
            if self.shown[index] != shown:
                self.names.setdefault(index, name)

    def _add(self, index: int, argument: str, flag: str) -> None:
        assignment = re.fullmatch(r"(?s)([\w.+~@\[\]'\" -]+)=(.*)", argument)
        if flag and not argument.startswith("--") and is_secret_setting(flag, argument):
            name, shown, secrets = flag, HIDDEN, [argument]
        elif assignment and is_secret_setting(assignment[1], assignment[2].strip("'\"")):
            name, shown = assignment[1], f"{assignment[1]}={HIDDEN}"
            # A sweep's choices, or a list's items, reach the program one by one.
            parts = [assignment[2], *assignment[2].split(",")]
            secrets = [part.strip("'\"[] ") for part in parts]
        elif assignment and not re.search(r"\s", assignment[1]):
            value, secrets = _scan(assignment[2])
            name, shown = assignment[1], f"{assignment[1]}={value}"
        else:
            name, (shown, secrets) = flag, _scan(argument)
        self.shown.append(shown)
        if secrets:
            self.names[index] = name
            self.secrets += [secret for secret in dict.fromkeys(secrets) if secret]


def remember(secrets: Iterable[str]) -> None:
    """Make credentials known for the rest of this process, also to crash reports."""
    new = set(secrets) - _remembered
    _remembered.update(new)
    for listener in listeners if new else ():
        listener(spellings(new))


def known_secrets(*, or_withheld: bool = False) -> list[str]:
    """Return the `spellings` of the credentials that were remembered or are in the environment."""
    return spellings([*_remembered, *environment_secrets(), *withheld * or_withheld])


def spellings(secrets: Iterable[str]) -> list[str]:
    """Return each credential as it is, as in a `repr` and as in JSON, the longest first.

    Those that are too short to be told from innocent text are left out.
    """
    found: set[str] = set()
    for secret in secrets:
        if len(secret) >= (_SHORTEST_MIXED if has_letters_and_digits(secret) else _SHORTEST):
            found.update((secret, repr(secret)[1:-1]))
            if not (secret.isascii() and secret.isprintable() and '"' not in secret):
                import json

                found.add(json.dumps(secret)[1:-1])
    return sorted(found, key=lambda text: (-len(text), text))


def hide_known(text: str, known: Sequence[str] | None = None) -> str:
    """Replace the known credentials, and change nothing else. `known` is from `spellings`."""
    for secret in known_secrets() if known is None else known:
        if secret in text:
            text = HIDDEN.join(piece.replace(secret, HIDDEN) for piece in text.split(HIDDEN))
    return text
