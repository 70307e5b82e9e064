"""Masking credentials before they are stored or sent."""

import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

MASK = "***"
# Anything shorter is masked only under its own name, since it turns up by chance in other text.
_SHORTEST_REMEMBERED = 6

_SECRET_WORD = re.compile(
    r"(password|passwd|passphrase|secret|credential|authorization|webhook)s?$"
    r"|^(api|access|auth|secret|private|hf)(key|token)s?$"
)
# A key or a token of one of these is a secret, unlike `image_key` and `max_tokens`.
_OWNERS = set(
    "api access private secret auth wandb license signing account client encryption ssh master "
    "subscription bearer refresh hf huggingface hub github openai anthropic gemini aws azure comet "
    "neptune mlflow kaggle slack".split()
)
_PASS_OWNERS = set("db database user admin smtp mail redis mysql pg postgres proxy".split())
# "token" alone is a secret, but most settings that end in it describe a tokenizer.
_VOCABULARY = set(
    "bos eos pad unk sep cls mask start end stop per class image video audio special next last "
    "first max min eot eod placeholder initializer blank null padding reg register".split()
)
_URL_USER = re.compile(r"(https?://)[^\s/:@?#]{1,512}(?=(:|:x-oauth-basic)?@)")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)[^\s/]{1,512}@")
_URL_PARAMETER = re.compile(r"([?&])([\w-]{1,64})=([^\s&]+)")
_SECRET_PARAMETER = re.compile(r"(?i)key|sig|.*signature")
_KNOWN_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-[\w-]{32,}|xox[abpr]-[\w-]{20,}|wandb_v1_\w{30,}|AKIA[A-Z0-9]{16}\b)"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=discord\.com/api/webhooks/)[\w/-]+"
)
_BEARER = re.compile(r"(\bBearer |(?i:\bauthorization: *(?:basic|token) ))[\w.~+/=-]{6,}")
# The start of `--name value`, `name=value`, `"name": value` or `{name:value`.
_SETTING = re.compile(
    r"(?<![\w.-])(?:(--[\w.-]{1,80}) +(?!-)"
    r"""|([\w.-]{1,80})(?:=|["']: *)|(?<=[{,])([\w.-]{1,80}):)"""
)
_VALUE = re.compile(r"""(["'])(.*?)\1|\[[^\]]*\]|[^\s&;,}]+""")
_known: tuple[str, ...] = ()  # replaced whole, since any thread may be reading it


def is_secret_name(name: str, parent: str = "") -> bool:
    """Whether a setting of this name holds a credential. `parent` is the section that it is in.

    >>> [is_secret_name(n) for n in ("--db-password", "apiKey", "HF_TOKEN", "max_tokens")]
    [True, True, True, False]
    >>> is_secret_name("key", "wandb"), is_secret_name("key", "image")
    (True, False)
    """
    words = _words(name)
    if any(map(_SECRET_WORD.search, words)):
        return True
    if words in (["key"], ["keys"], ["pass"]):
        words = _words(parent)[-1:] + words
    for before, word in itertools.pairwise(words):
        if before in _OWNERS and word in ("key", "keys", "token", "tokens"):
            return True
    before, last = ["", "", *words][-2:]
    if last == "token":
        return before not in _VOCABULARY
    return last in ("auth", "pwd") or (last == "pass" and before in _PASS_OWNERS)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def remember(secret: str) -> None:
    """Mask this exact text from now on, wherever it appears."""
    global _known
    if secret not in _known:
        _known = tuple(sorted((*_known, secret), key=len, reverse=True))


def remember_value(value: object) -> None:
    """For what was found under a secret name, which may be a mere setting or a file's path."""
    if isinstance(value, str) and len(value := value.strip()) >= _SHORTEST_REMEMBERED:
        if not value.startswith(("${", MASK)) and not (value[0] == "/" and os.path.exists(value)):
            remember(value)
            if value.startswith("Bearer "):
                remember_value(value.removeprefix("Bearer "))


def remember_launch_secrets() -> None:
    """Those in the environment and the command line, which a script may put inside other values."""
    for name, value in list(os.environ.items()):
        if name != "PWD" and is_secret_name(name):
            remember_value(value)
    remember_arguments(sys.argv)


def mask_text(text: str) -> str:
    """For any text: masks remembered secrets, those in URLs, and tokens of well-known shapes."""
    for secret in _known:
        text = text.replace(secret, MASK)
    text = _KNOWN_SHAPES.sub(MASK, text)
    if "://" not in text:
        return text
    text = _URL_PASSWORD.sub(rf"\1{MASK}@", _URL_USER.sub(rf"\1{MASK}", text))
    return _URL_PARAMETER.sub(_mask_parameter, text)


def _mask_parameter(found: re.Match[str]) -> str:
    is_secret = is_secret_name(found[2]) or _SECRET_PARAMETER.fullmatch(found[2])
    return f"{found[1]}{found[2]}={MASK}" if is_secret else found[0]


def mask_setting(text: str) -> str:
    """For a value that may hold settings of its own, such as a command or some JSON.

    >>> mask_setting("HF_TOKEN=abc run --lr 1 --password 'a b'")
    "HF_TOKEN=*** run --lr 1 --password '***'"
    """
    text = _BEARER.sub(rf"\1{MASK}", mask_text(text))
    pieces, done = [], 0
    for setting in _SETTING.finditer(text):
        if setting.start() >= done and is_secret_name(setting[1] or setting[2] or setting[3]):
            value = _VALUE.match(text, setting.end())
            if value and value[0].lower() not in ("true", "false", "none", "null"):
                start, end = value.span(2 if value[1] else 0)
                pieces += [text[done:start], MASK]
                done = end
    return "".join(pieces) + text[done:]


def mask_command(arguments: Sequence[str]) -> list[str]:
    """Masks `--name value`, `--name=value` and Hydra's `name=value`."""
    remember_arguments(arguments)
    return [mask_setting(argument) for argument in mask_arguments(arguments)]


def mask_arguments(arguments: Sequence[Any]) -> list[Any]:
    masked = list(arguments)
    for place, head, _ in _secret_arguments(arguments):
        masked[place] = head + MASK
    return masked


def remember_arguments(arguments: Sequence[Any]) -> None:
    for _, _, secret in _secret_arguments(arguments):
        remember_value(secret)


def _secret_arguments(arguments: Sequence[Any]) -> Iterator[tuple[int, str, Any]]:
    """Each one's place, what comes before the secret in it, and the secret."""
    value_follows = takes_many = False
    for place, argument in enumerate(arguments):
        text = argument if isinstance(argument, str) else ""
        name, equals, value = text.partition("=")
        is_name = re.fullmatch(r"[-+~@\w./]{1,200}", name) is not None
        if value_follows and not text.startswith("--"):
            yield place, "", argument
            value_follows = takes_many
            continue
        if equals and is_name and is_secret_name(name):
            yield place, name + equals, value
        value_follows = is_name and name.startswith("-") and not equals and is_secret_name(name)
        takes_many = name.endswith(("keys", "tokens", "passwords"))
