"""The stage that computes the caller's derived keys."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from distlog.job.notice import describe
from distlog.logger.write.rows import Draft, Finding

Formula: TypeAlias = Callable[[Mapping[str, float]], Any]


def add_derived(formulas: Mapping[str, Formula], row: Draft) -> Iterator[Finding]:
    for key, formula in list(formulas.items()):  # another thread may add one meanwhile
        if key in row.own_keys:
            continue
        try:
            result = formula(dict(row.values))
            if result is not None:
                row.values[key] = _number(result)
        except KeyError:
            pass
        except (Exception, SystemExit) as error:
            message = f"the function for {key!r} raised {describe(error)}, so that key is left out"
            yield Finding("derive", message, once=key)


def _number(result: Any) -> float:
    result = result.item() if hasattr(result, "item") else result
    if not isinstance(result, numbers.Real):
        raise TypeError(f"it gave a {type(result).__name__}, where a number is needed")
    value = float(result)  # raises for an integer that no sink could hold
    return int(result) if isinstance(result, numbers.Integral) else value
