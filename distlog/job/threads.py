"""distlog's own threads."""

import threading
from collections.abc import Callable

_PREFIX = "distlog-"


def start_thread(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """A daemon, so that one stuck in a sink or the store cannot keep the process alive."""
    thread = threading.Thread(target=target, args=args, name=_PREFIX + name, daemon=True)
    thread.start()
    return thread


def own_threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name.startswith(_PREFIX)]


def on_own_thread() -> bool:
    return threading.current_thread().name.startswith(_PREFIX)
