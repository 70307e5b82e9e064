"""Masking credentials before they are stored or sent."""

import re
from collections.abc import Sequence

MASK = "***"

_SECRET_WORDS = set(
    "password passwd passphrase secret secrets credential credentials apikey authorization "
    "webhook".split()
)
_SECRET_KEYS = set("api access private secret auth wandb license signing account".split())
# "token" alone is a secret, but most settings that end in it describe a tokenizer.
_VOCABULARY = set(
    "bos eos pad unk sep cls mask start end stop per class image video audio special next last "
    "first max min eot eod placeholder initializer blank null padding reg register".split()
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)[^\s/]{1,512}@")
_URL_PARAMETER = re.compile(r"([?&])([\w-]{1,64})=([^\s&]+)")
_known: list[str] = []


def is_secret_name(name: str) -> bool:
    """Whether a setting of this name holds a credential.

    >>> [is_secret_name(n) for n in ("--db-password", "apiKey", "HF_TOKEN", "max_tokens")]
    [True, True, True, False]
    """
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    before, last = ["", "", *(word.lower() for word in words)][-2:]
    if _SECRET_WORDS.intersection(word.lower() for word in words):
        return True
    if "key" in (last, before):
        return before in _SECRET_KEYS or "access_key" in "_".join(words).lower()
    if last == "token":
        return before not in _VOCABULARY
    return last in ("auth", "pwd", "accesstoken", "authtoken")


def remember(secret: str) -> None:
    """Mask this exact text from now on, wherever it appears."""
    if secret not in _known:
        _known.append(secret)
        _known.sort(key=len, reverse=True)


def mask_text(text: str) -> str:
    for secret in tuple(_known):
        text = text.replace(secret, MASK)
    if "://" not in text:
        return text
    text = _URL_PASSWORD.sub(rf"\1{MASK}@", text)
    return _URL_PARAMETER.sub(
        lambda found: f"{found[1]}{found[2]}={MASK}" if is_secret_name(found[2]) else found[0], text
    )


def mask_command(arguments: Sequence[str]) -> list[str]:
    """Masks `--name value`, `--name=value` and Hydra's `name=value`."""
    masked, value_follows = [], False
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        if value_follows and not argument.startswith("--"):
            masked.append(MASK)
        elif equals and "://" not in name and is_secret_name(name):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(mask_text(argument))
        value_follows = argument.startswith("-") and not equals and is_secret_name(name)
    return masked
