"""Masking credentials before they are stored or sent, and nothing else.

A name and its value are judged together. `password` holds a secret whatever its text is, while
`groq_key` or `image_key` does only if its text looks random. Some tokens are known by their shape
alone. A credential that has been found is remembered, and masked wherever else it appears.
"""

import enum
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

MASK = "***"

_PASSWORD = re.compile(r"(password|passwd|passphrase|passcode)s?$|^(pwd|pw)$")
_SECRET_WORD = re.compile(
    r"(secret|credential|authorization|webhook|cookie)s?$|^(auth|psk|creds)$"
    r"|^(api|access|auth|secret|private|hf|wandb)(key|token)s?$"
)
_SERVICES = set(
    "api wandb hf huggingface hub github gitlab openai anthropic gemini groq aws azure comet "
    "neptune mlflow kaggle slack discord telegram".split()
)
# A key or a token of one of these is a secret, unlike `image_key` and `max_tokens`.
_OWNERS = _SERVICES | set(
    "access private secret auth oauth license signing account encryption ssh master subscription "
    "bearer refresh".split()
)
_PASS_OWNERS = set("db database user admin smtp mail redis mysql pg postgres proxy".split())
# Words that may follow a secret's name, as in `api_key_prod` and `webhook_url`.
_QUALIFIERS = set("prod production dev test staging old new backup value string base b".split())
_VOCABULARY = set(
    "bos sos eos pad unk sep cls mask start end stop class image video audio special placeholder "
    "initializer instance prefix suffix trigger".split()
)
_NEVER_SECRET = set("cache commit hash sha public pub".split())  # in front of `key` or `token`

_HINT = re.compile(
    "|".join([*_SERVICES, *"key token pass pw secret cred auth hook cookie psk sig login".split()])
)
_NO_TEXT = re.compile(r"(?i)|true|false|none|null|\*\*\*")
_NUMBER = re.compile(r"[-+]?\d{1,15}(\.\d*)?(e[-+]?\d{1,3})?")
_PATH = re.compile(r"(~|\.\.?)/[\w./-]+|/[\w./-]*(/\.\w+/[\w.-]+|\.[a-z]{2,5})")
_RUN = re.compile(r"[A-Za-z0-9]+")
_PIECE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")

_SHAPES = re.compile(
    r"\b(?:(?:hf|api_org|gsk|gh[pousr]|npm|r8|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{24,}"
    r"|(?:github_pat_|wandb_v1_|dckr_pat_|lsv2_|tgp_v1_|glpat-|xox[abpr]-|pypi-AgE)[\w-]{20,}"
    r"|(?:sk|xai|nvapi|pplx|tvly)-(?=[\w-]{0,60}[A-Za-z0-9]{16})[\w-]{24,}"
    r"|(?:AIza|ya29\.)[\w-]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b|dapi[0-9a-f]{32}|local-[0-9a-f]{40}"
    r"|eyJ[\w-]{8,512}\.eyJ[\w-]{2,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,9}-----(?s:.*?)(?:-----END [A-Z ]+-----|\Z)"
)
# In each of these the secret is all that follows the first group.
_PLACES = [
    (hint, re.compile(pattern))
    for hint, pattern in [
        ("://", r"(https?://)[^\s/:@?#\"']{1,512}(?=(?::|:x-oauth-basic)?@)"),
        # A password may hold a slash, unlike a port, or an at sign.
        (
            "://",
            r"(://[^\s/:@]{0,256}:)(?!\d{1,5}[/?])[^\s@\"]{1,512}(?:@[^\s/@\"]+)*(?=@(?!sha2))",
        ),
        ("://", r"(?i)([?&](?:key|sig|token|auth|[\w-]{0,40}signature)=)[^\s&\"']+"),
        ("hook", r"(hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/)[\w/-]+"),
        ("telegram", r"(telegram\.org/bot)[\w:-]+"),
        ("bearer ", r"(\bBearer )[\w.~+/=-]{6,}"),
        ("cookie", r"(?i)((?<![\w-])(?:set-)?cookie: *)[^\s=]{1,200}=[^\r\n\"']*"),
        ("authorization", r"(?i)(\bauthorization: *(?:basic|token|bearer) )[\w.~+/=-]+"),
        ("curl", r"(\bcurl\b(?:.|\\\n){0,500}?\s(?:-u|--user)[ =]*[\"']?[^\s:]{0,256}:)[^\s\"']+"),
        ("login", r"(\bwandb login(?: --\S+){0,4} )(?=\S*\d)[\w-]{20,}"),
        (" -p", r"(\b(?:login|sshpass)\b.{0,200}? -p +)\S+"),
    ]
]
# The start of `--name value`, `name=value`, `name: value`, `"name": value` or `("name", value)`.
_SETTING = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?P<sign>
        \\?["']?[ ]*(?::[ ]*(?:str[ ]=[ ]*)?|=(?!=)[ ]*)(?!//)
        | ["'],[ ]*(?=["'])
        | [ ]+(?!-)
    )""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""b?(\\?["'])(?P<quoted>(?:\\.|[^\\\n]){0,4096}?)\1
    | \[[^\[\]]{0,4096}\] | \([^()]{0,4096}\)
    | [^\s&;,{}()\[\]"'][^\s&;,}]*(?<![)\]"'])""",
    re.VERBOSE,
)
_known: tuple[str, ...] = ()  # replaced whole, since any thread may be reading it


class Suspicion(enum.IntEnum):
    """What a setting's name says about its value."""

    NONE = 0
    IF_RANDOM = 1  # `groq_key`, `secret_name`, `use_wandb`
    UNLESS_WORDS = 2  # `bot_token`, which could be a tokenizer's
    SURE = 3


@functools.lru_cache(4096)
def suspicion(name: str, section: str = "") -> Suspicion:
    if not _HINT.search(name.lower()):
        return Suspicion.NONE
    words = _words(name)
    while len(words) > 1 and (words[-1] in _QUALIFIERS or words[-2:] == ["webhook", "url"]):
        words.pop()
    before, last = ["", "", *(_words(section) if len(words) == 1 else ()), *words][-2:]
    is_key = last in ("key", "keys", "token", "tokens")
    if _PASSWORD.search(last) or _SECRET_WORD.search(last) or (is_key and before in _OWNERS):
        return Suspicion.SURE
    if words == ["token"] or (last == "pass" and before in _PASS_OWNERS):
        return Suspicion.UNLESS_WORDS if before in _VOCABULARY else Suspicion.SURE
    if last == "token" and before not in _VOCABULARY | _NEVER_SECRET:
        return Suspicion.UNLESS_WORDS
    is_named = last in _SERVICES or last.endswith(
        ("key", "keys", "token", "tokens", "login", "pass")
    )
    is_mentioned = any(_PASSWORD.search(word) or _SECRET_WORD.search(word) for word in words)
    is_mentioned |= not {"key", "token"}.isdisjoint(words) and not _OWNERS.isdisjoint(words)
    is_suspect = (is_named or is_mentioned) and _NEVER_SECRET.isdisjoint(words)
    return Suspicion.IF_RANDOM if is_suspect else Suspicion.NONE


def _words(name: str) -> list[str]:
    return [piece.lower() for piece in _PIECE.findall(name) if not piece.isdigit()]


def is_secret(text: str, level: Suspicion) -> bool:
    """Whether this is a credential, under a name that has that level of suspicion.

    >>> names = ["password", "bot_token", "image_key"]
    >>> [[is_secret(text, suspicion(name)) for name in names] for text in ("cat", "hunter2")]
    [[True, False, False], [True, True, False]]
    """
    if not level or _NO_TEXT.fullmatch(text) or _is_path(text):
        return False
    if level is Suspicion.SURE:
        return not re.fullmatch(r"</?\|?[A-Za-z_]+\|?>|\[[A-Z]+\]", text)  # such as "<s>"
    if re.search(r"[\s<\[]|://", text):
        return False
    return _looks_random(text) or (level is Suspicion.UNLESS_WORDS and _is_no_word(text))


def _is_path(text: str) -> bool:
    return text[:1] in "~./" and bool(_PATH.fullmatch(text) or os.path.exists(text))


def _looks_random(text: str) -> bool:
    """Whether it has a long run of letters and digits, or often changes between their kinds."""
    runs = _RUN.findall(text)
    longest = max(runs, key=len, default="")
    changes = len(_PIECE.findall(text)) - len(runs)
    in_words = sum(map(len, re.findall("[A-Z][a-z]{2,}", longest)))
    is_camel_case = changes > 2 and in_words > 0.8 * len(longest)
    is_long = len(longest) >= (32 if longest.isalpha() else 20) and not is_camel_case
    return is_long or (len(longest) >= 12 and changes >= len(text) / 4)


def _is_no_word(text: str) -> bool:
    """Whether it is unlikely to turn up in other text by chance."""
    if len(text) < 6 or (text.isdigit() and len(text) < 10):
        return False
    is_mixed = any(len(run) >= 6 and not run.isalpha() for run in _RUN.findall(text))
    return is_mixed or len(text) >= 14 or _looks_random(text) or bool(re.search("[!#$%&*@^]", text))


def remember(secret: str) -> None:
    """Mask this exact text from now on, wherever it appears."""
    global _known
    if secret not in _known:
        _known = tuple(sorted((*_known, secret), key=len, reverse=True))


def remember_value(value: object) -> None:
    """For a secret that was found by its name. A weak password must not mask a common word."""
    if isinstance(value, str):
        text = value.strip().removeprefix("Bearer ")
        if _is_no_word(text) and not text.startswith(("${", MASK)):
            remember(text)


def remember_launch_secrets() -> None:
    """Those in the environment and the command line, which a script may put inside other values."""
    for name, value in list(os.environ.items()):
        if name != "PWD" and is_secret(value, suspicion(name)):
            remember_value(value)
    mask_arguments(sys.argv)


def mask_text(text: str) -> str:
    """For a message, a traceback or a value, which may hold a command, a repr, JSON or YAML.

    >>> mask_text("HF_TOKEN=abc run --max_tokens 5 --password 'a b'")
    "HF_TOKEN=*** run --max_tokens 5 --password '***'"
    """
    for secret in _known:
        text = text.replace(secret, MASK)
    if len(text) >= 20:
        text = _SHAPES.sub(MASK, text)
    lower = text.lower()
    for hint, place in _PLACES:
        if hint in lower:
            text = place.sub(rf"\1{MASK}", text)
    if not _HINT.search(lower):
        return text
    pieces = []
    done = 0
    for start, end in _secret_spans(text):
        pieces += [text[done:start], MASK]
        done = end
    return "".join(pieces) + text[done:]


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    section = ""
    done = 0
    for setting in _SETTING.finditer(text):
        name, sign = setting.groups()
        if setting.start() < done:
            continue
        if text.startswith(("{", "\n"), setting.end()):
            section = name
        level = suspicion(name, section)
        value = _VALUE.match(text, setting.end()) if level else None
        if value is None:
            continue
        start, end = value.span("quoted" if value[1] else 0)
        before = text[max(setting.start() - 80, 0) : setting.start()]
        begins_line = not before.rpartition("\n")[2].strip(" -")
        is_option = name.startswith("--")
        is_pair = "," in sign and before.endswith(("('", '("', "['", '["'))
        if ("," in sign or sign.isspace()) and not (is_option or is_pair):
            # A sentence: "using the key 3f9a...", but not "github 3f9a...".
            level = Suspicion.NONE if name.lower() in _SERVICES else Suspicion.IF_RANDOM
        elif name.isalpha() and not _PASSWORD.search(name.lower()):
            is_prose = sign == ": " and not begins_line
            if is_prose or name.lower() == "token":  # "next token: cat", "the secret: luck"
                level = min(level, Suspicion.UNLESS_WORDS)
        is_yaml = sign == ": " and begins_line and not value[1] and level is Suspicion.SURE
        if is_yaml and _PASSWORD.search(name.lower()):  # which may have any character in it
            end = start + len(text[start : start + 512].splitlines()[0].rstrip())
        found = text[start:end]
        if text[start - 1] not in "\"'" and _is_number(found, name):
            continue
        if is_secret(found, level) and not found.endswith(f" {MASK}"):
            if not text.startswith(f" {MASK}", end):  # "Authorization: Bearer ***"
                yield start, end
                done = end


def _is_number(text: str, name: str) -> bool:
    """In text nothing has a type, but digits given as a password are a PIN."""
    is_pin = len(text) > 3 and _PASSWORD.search("".join(_words(name)[-1:]))
    return bool(_NUMBER.fullmatch(text)) and not is_pin


def mask_arguments(arguments: Sequence[Any]) -> list[Any]:
    """Masks and remembers the secrets of `--name value`, `--name=value` and `name=value`."""
    masked = list(arguments)
    option = ""  # whose value comes next
    for place, argument in enumerate(arguments):
        if not isinstance(argument, str):
            option = ""
            continue
        name, head = _name_of_argument(argument, option)
        value = argument.removeprefix(head)
        if is_secret(value, suspicion(name)) and not _is_number(value, name):
            remember_value(value)
            masked[place] = head + MASK
        if re.fullmatch(r"--?[A-Za-z][\w.-]{0,200}", argument):
            option = argument
        elif argument.startswith("--") or not option.endswith(("keys", "tokens", "passwords")):
            option = ""
    return masked


def _name_of_argument(argument: str, option: str) -> tuple[str, str]:
    """The name that says what its value is, and the text in front of that value."""
    if option in ("-u", "--user") and (found := re.match(r"[^:/]*:(?!\d+$|/)", argument)):
        return "password", found[0]
    if suspicion(option) and not argument.startswith("--"):
        return option, ""
    found = re.match(r"[-+~@\w./]{1,200}=", argument)
    return (found[0], found[0]) if found else ("", "")


def mask_command(arguments: Sequence[str]) -> list[str]:
    return [mask_text(argument) for argument in mask_arguments(arguments)]
