"""What `Logger.state_dict()` holds.

`torch.distributed.checkpoint` loads exactly the keys of the state that it is given, and refuses
any that its checkpoint lacks. So a state never has keys other than `format` and `step`, and the
totals ride in `format`: it is the number 1 without them, and a line of JSON with them.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from distlog.job.checks import check_state_format, whole_number
from distlog.logger.send.partial import ExactAmounts, Totals

NEWEST = 2


class _Format(msgspec.Struct):
    version: int
    totals: ExactAmounts = {}
    is_exact: bool = True


def pack_state(step: int, totals: Totals | None) -> dict[str, Any]:
    if totals is None or not totals.amounts:
        return {"format": 1, "step": step}
    line = msgspec.json.encode(_Format(NEWEST, totals.amounts, totals.is_exact))
    return {"format": line.decode(), "step": step}


def unpack_state(state: Mapping[str, Any]) -> tuple[int, Totals | None]:
    totals = None
    if isinstance(state, Mapping) and isinstance(state.get("format"), str):
        try:
            found = msgspec.json.decode(state["format"], type=_Format)
        except msgspec.DecodeError as error:
            raise ValueError(f"Logger.load_state_dict: the state is damaged ({error})") from None
        state, totals = {**state, "format": found.version}, Totals(found.totals, found.is_exact)
    check_state_format(state, NEWEST if totals else 1, "Logger", "step")
    return whole_number("the state's step", state["step"]), totals
