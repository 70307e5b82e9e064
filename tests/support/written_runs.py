"""Run directories written by hand, for what a real job would take too long to do."""

import json

START = 1_800_000_000.0


def attempt(number=0, started=0, ended=100, **fields):
    """Times are seconds after START."""
    times = {"started": START + started, "ended": None if ended is None else START + ended}
    defaults = {"status": "finished", "start_step": 0, "total_steps": None, "world_size": 1}
    return {"attempt": number, **times, **defaults, "hosts": ["node0"], **fields}


def row(step, values, *, phase=None, attempt=0, at=None, ranks=1):
    """With a list of `ranks` and of each key's values, a line of ranks.jsonl."""
    time = START + (step if at is None else at)
    head = {"_step": step, "_time": time, "_phase": phase, "_attempt": attempt, "_ranks": ranks}
    return head | values


def event(type, step, *, attempt=0, at=None, **fields):
    time = START + (step if at is None else at)
    return {"type": type, "step": step, "time": time, "attempt": attempt, **fields}


def alert(kind, step, message, ranks=(0,), **more):
    return event("alert", step, kind=kind, ranks=list(ranks), message=message, **more)


def append(path, lines):
    with path.open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def write_run(directory, rows=(), *, attempts=None, events=(), ranks=(), config=None):
    directory.mkdir(parents=True, exist_ok=True)
    described = {"format": 1, "id": "0123456789ab", "name": "main", "config": config or {}}
    (directory / "run.json").write_text(
        json.dumps(described | {"attempts": attempts or [attempt()]})
    )
    for name, lines in (("metrics", rows), ("events", events), ("ranks", ranks)):
        if lines:
            append(directory / f"{name}.jsonl", lines)
    return directory
