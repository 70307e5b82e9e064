"""This process's stacks, and whether another process on this host still runs."""

import contextlib
import os
import sys
import threading
import traceback
from pathlib import Path


def stacks() -> str:
    """The main thread's, then those of threads that Python did not start, such as autograd's."""
    started = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy-")}
    frames, texts = sys._current_frames(), []
    if main := frames.get(threading.main_thread().ident or 0):
        texts.append("".join(traceback.format_stack(main, limit=30)))
    others = {"".join(traceback.format_stack(f, 15)) for i, f in frames.items() if i not in started}
    texts += [f"  and on a native thread, such as autograd's:\n{one}" for one in sorted(others)[:4]]
    return "".join(texts) or "  (no Python frame)\n"


def machine_id() -> str:
    """The same for processes that can see each other's ids, or empty where that is not known."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


def is_running(pid: int) -> bool:
    try:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    except OSError:
        return True
    return state not in (b"Z", b"X")
