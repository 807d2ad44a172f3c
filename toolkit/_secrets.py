"""Recognising credentials, for everything that writes a user's values into a message or a file.

This is best effort. The patterns are compiled at first use, which keeps the import cheap.
"""

import functools
import re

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
    r"(?!.*_(?:file|path|dir|name|env|var|url|type|len|length|size|count|prompt|required)s?$)"
)
# In ML code these are as often a piece of text, so the value decides.
_DOUBTFUL_NAME = r"(?:^|_)(?:token|bearer|auth|pwd|pw|pass|sig|signature)[_\d]*$"
_VOCABULARY_NAME = r"(?:^|_)(?:[be]os|pad|unk|sep|cls|mask|blank|start|end|stop|next|last)_token$"
_KEY_NAME = r"(?:^|_)key$"
_RANDOM_WORD = r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{10}|[A-Za-z\d]{24}"
_MADE_UP_WORD = r"(?=.*[A-Za-z])(?=(?:.*?\d){3})[\w!#$%&*+.=@-]{7,}"  # Such as `hunter2-48`.
_QUERY_NAMES = ("token", "key", "auth", "sig", "signature")

_HINTS = r"pass|secret|cred|auth|bearer|cookie|pw|token|key|sig"
_ASSIGNMENT = (
    rf"(?i)(?<![\w-])(?P<name>[\w-]{{0,60}}?(?:{_HINTS})[\w-]{{0,20}}+)"
    r"""(?P<sign>\\?["']?\]?(?:: \w+)? *(?:==?|:) *| (?=[^-]))"""
    r"""(?:(?P<quote>b?\\?["'])(?P<quoted>[^"'\n]+?)(?=\\?["'\n]|$)"""
    r"""|(?P<bare>[^\s"'&,;()\[\]{}<>]+))"""
)
# People leave a password's slashes unescaped, but `host:80/@page` has none.
_URL_PASSWORD = r"(://[^/\s:@]*:)(?!\{)(?:(?!\d+\W)[^\s,]{1,200}|[^/\s]+)(?=@)|(://)[\w-]{20,}(?=@)"
_AUTH_HEADER = r"\b((?:Bearer|Basic|Token) )(?=[A-Za-z]*[\d_=.-]\w|\w{20})[\w.~+/=-]{8,}"
_KNOWN_FORMAT = (
    r"\b(?:hf_[A-Za-z\d]{20,}|sk-[\w-]{20,}|gh[pousr]_[A-Za-z\d]{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z\d]{16}\b|AIza[\w-]{35}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*-----)?"
)
_FORMAT_HINTS = r"hf_|sk-|gh[pousr]_|_pat_|glpat|xox|IA|AIza|eyJ|slack|-----|Bearer|Basic|Token"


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
        if text.startswith(("/", "<")) or _name_matches(_VOCABULARY_NAME, name[-80:]):
            return False
        is_made_up = name.strip("-_").isalpha() and re.fullmatch(_MADE_UP_WORD, text[:60])
        return name in ("pwd", "pw") or bool(is_made_up or re.search(_RANDOM_WORD, text[:200]))
    is_one_long_word = 32 <= len(text) <= 200 and text.isascii() and text.isalnum()
    return is_one_long_word and _name_matches(_KEY_NAME, name[-80:])


def hide_secrets(text: str, *, is_code: bool = False) -> str:
    """Replace the credentials that can be recognised in free text.

    In source code only a literal is a credential: `login(password=password)` stays.
    """
    if "://" in text:
        text = re.sub(_URL_PASSWORD, rf"\1\2{HIDDEN}", text)
    if re.search(_FORMAT_HINTS, text):
        text = re.sub(_AUTH_HEADER, rf"\1{HIDDEN}", re.sub(_KNOWN_FORMAT, HIDDEN, text))
    if re.search(_HINTS, text.lower()):
        text = _hide_assignments(text, is_code)
    return text


def _hide_assignments(text: str, is_code: bool) -> str:
    pattern = re.compile(_ASSIGNMENT)
    pieces, copied, position = [], 0, 0
    while match := pattern.search(text, position):
        # A harmless value is searched too: it may be a URL with a credential in its query.
        position = match.end("name")
        if _assigns_secret(match, is_code):
            start, position = match.span("quoted" if match["quote"] else "bare")
            pieces += [text[copied:start], HIDDEN]
            copied = position
    return "".join([*pieces, text[copied:]])


def _assigns_secret(match: re.Match[str], is_code: bool) -> bool:
    name, sign, value = match["name"], match["sign"], match["quoted"] or match["bare"]
    if sign == " " and not name.startswith("--"):
        return False
    if match["bare"]:
        is_prose = sign.strip() == ":" and value.rstrip(".").isalpha() and len(value) < 12
        if is_code or is_prose or value in ("None", "True", "False"):
            return False
    is_in_query = sign == "=" and match.string.endswith(("?", "&"), 0, match.start())
    if is_code and "{" in value:
        return False
    return is_secret(name, value) or (is_in_query and name.lower() in _QUERY_NAMES)
