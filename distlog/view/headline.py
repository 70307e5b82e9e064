"""What to say first about a run: its main keys, their results, and its config."""

import fnmatch
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from distlog.run.keys import is_automatic, is_companion, natural_key
from distlog.run.reading.history import History

MAIN_KEYS = 3
_LOWER_IS_BETTER = frozenset(
    "loss nll bpb bpc bpd ppl perplexity error err mse rmse mae wer cer fid kid fvd lpips".split()
)
_HIGHER_IS_BETTER = frozenset(
    "acc accuracy f1 precision recall auc auroc map iou miou dice bleu rouge psnr ssim "
    "reward return mfu".split()
)
# Such as loss_scale or reward/std, which are about a result, and are none.
_NEITHER = frozenset("scale weight coef std var count rank step".split())


@dataclass(frozen=True)
class Result:
    """One key of one run.

    A row that lacks ranks is noisier than the others, so it can only be the `last`. The rest are
    of whole rows, and None where there is none. `final` is the last of those. NaN is the lowest
    or the highest only where there is nothing else.
    """

    last: float
    last_step: int
    last_lacks_ranks: bool
    final: float | None = None
    lowest: float | None = None
    lowest_step: int | None = None
    highest: float | None = None
    highest_step: int | None = None


def result(history: History, key: str) -> Result | None:
    if key not in history.keys:
        return None
    series = history.series(key)
    floats = series.floats()
    values = floats if series.values.dtype == object else series.values  # integers stay exact
    last = values.item(-1), series.steps.item(-1), series.lacking.item(-1)
    whole = np.flatnonzero(~series.lacking)
    if not len(whole):
        return Result(*last)
    numbers = whole[~np.isnan(floats[whole])]
    candidates = numbers if len(numbers) else whole
    low = candidates[values[candidates].argmin()]
    high = candidates[values[candidates].argmax()]
    return Result(
        *last,
        final=values.item(whole[-1]),
        lowest=values.item(low),
        lowest_step=series.steps.item(low),
        highest=values.item(high),
        highest_step=series.steps.item(high),
    )


def better(key: str) -> Literal["lowest", "highest"] | None:
    """Which end is best, where the key's name leaves no doubt.

    >>> [better(key) for key in ("val/loss", "top1_acc", "val/acc1", "loss_scale", "lr")]
    ['lowest', 'highest', 'highest', None, None]
    """
    words = set(re.findall("f1|[a-z]+", key.lower()))
    is_lower = bool(words & _LOWER_IS_BETTER)
    is_higher = bool(words & _HIGHER_IS_BETTER)
    if is_lower == is_higher or words & _NEITHER:
        return None
    return "lowest" if is_lower else "highest"


def matching(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """In the order of the patterns, and then of the keys."""
    keys = list(keys)
    found = (k for glob in patterns for k in keys if k == glob or fnmatch.fnmatchcase(k, glob))
    return list(dict.fromkeys(found))


def main_keys(histories: Sequence[History], most: int, patterns: Sequence[str] = ()) -> list[str]:
    """All that match, or else the training loss, other losses, other results, and the rest."""
    keys = {key for history in histories for key in history.keys}
    if patterns:
        return matching(sorted(keys, key=natural_key), patterns)
    phases = tuple(f"{name}/" for one in histories for name in one.columns.phases if name)

    def importance(key: str) -> tuple[object, ...]:
        is_apart = key.startswith(phases) or is_held_out(key)
        if re.fullmatch("(.*/|train_|val_|valid_|eval_|test_)?loss", key.lower()):
            kind = int(is_apart)
        else:
            kind = 2 if is_apart else 3 if better(key) else 4
        return kind, better(key) is None, key.count("/"), natural_key(key)

    def is_detail(key: str) -> bool:
        """A distribution's mean stands for all its keys."""
        name, _, part = key.rpartition("/")
        return part != "mean" and f"{name}/mean" in keys and f"{name}/count" in keys

    own = (key for key in keys if not (is_automatic(key, keys) or is_companion(key, keys)))
    return sorted((key for key in own if not is_detail(key)), key=importance)[:most]


def training_losses(history: History) -> list[str]:
    """The losses that were watched, or else the main key if it is one."""
    watched = [key for key in history.keys if f"{key}_max_step" in history.keys]
    keys = dict.fromkeys([*main_keys([history], 1), *watched])
    return [key for key in keys if "loss" in key.lower() and better(key) and not is_held_out(key)]


def is_held_out(key: str) -> bool:
    return bool(re.match("(val|valid|validation|eval|test)[/_]", key.lower()))


def flat_config(config: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Each value as text, under its dotted name.

    >>> flat_config({"lr": 0.1, "model": {"name": "vit", "sizes": [1, 2]}})
    {'lr': '0.1', 'model.name': 'vit', 'model.sizes': '[1, 2]'}
    """
    flat: dict[str, str] = {}
    for name, value in config.items():
        if isinstance(value, dict) and value:
            flat |= flat_config(value, f"{prefix}{name}.")
        else:
            is_text = isinstance(value, str) and value
            flat[prefix + name] = value if is_text else json.dumps(value, ensure_ascii=False)
    return flat
