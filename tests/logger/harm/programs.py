"""Small programs that must behave the same with a Logger and without one."""

import asyncio
import atexit
import contextlib
import copy
import ctypes
import faulthandler
import importlib
import inspect
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import threading
import time
import warnings
from pathlib import Path
from signal import SIGINT, SIGTERM
from typing import NamedTuple

import torch

import distlog

ALL_ROWS = {10: 5.5, 20: 15.5, 25: 23}  # the last is the open window
FINISHED_ROWS = {10: 5.5, 20: 15.5}
_ALREADY_IMPORTED = len(sys.modules)
forking = multiprocessing.get_context("fork")


class Program(NamedTuple):
    function: object
    args: tuple
    code: int  # and then what the Logger's run must say
    status: str
    rows: dict
    is_chatty: bool  # distlog has lines of its own in the output


PROGRAMS = {}


def program(*args, code=0, status="finished", rows=ALL_ROWS, is_chatty=False):
    def add(function):
        name = "-".join([function.__name__, *map(str, args)])
        PROGRAMS[name] = Program(function, args, code, status, rows, is_chatty)
        return function

    return add


def dies_of_sigterm(*args, **options):
    return program(*args, **{"code": -SIGTERM, "status": "terminated", **options})


class NoLogger(contextlib.nullcontext):
    handler = logging.NullHandler()

    def __init__(self, *args, **kwargs):
        self.enter_result = self

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self

    def __deepcopy__(self, memo):
        return self


def trained(logger, last=25, **options):
    log = logger("run", **{"every": 10, "sinks": (), **options})
    train(log, 1, last)
    return log


def train(log, first, last):
    for step in range(first, last + 1):
        log.scalar("loss", float(step))
        log.step()


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def wait_for(condition):
    while not condition():  # the runner has the timeout
        time.sleep(0.01)


def has_written(log, rows):
    with contextlib.suppress(FileNotFoundError):
        return isinstance(log, NoLogger) or distlog.read("run").series("loss") == rows
    return False


def send(number):
    os.kill(os.getpid(), number)


def native_call(meanwhile):
    """Like a stuck collective, it lets go of the GIL and ignores signals."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    uncontended = mutex.raw

    def other_thread():
        wait_for(lambda: mutex.raw != uncontended)
        meanwhile()
        libc.pthread_mutex_unlock(mutex)

    threading.Thread(target=other_thread, daemon=True).start()
    libc.pthread_mutex_lock(mutex)


def sigterm_during_a_native_call():
    native_call(lambda: (send(SIGTERM), threading.Event().wait()))


def give_distlog_time_to_err():
    time.sleep(0.5)


# Forks


def fork_while(is_busy):
    """Each child finishes the imports that it was born in, as a worker's dataset might."""
    fates, count = set(), 0
    while count < 12 or is_busy():
        if not (pid := os.fork()):
            signal.alarm(20)
            for name, module in list(sys.modules.items())[_ALREADY_IMPORTED:]:
                spec = inspect.getattr_static(module, "__spec__", None)
                if getattr(spec, "_initializing", False):
                    importlib.import_module(name)
            print(end="", flush=True)
            logging.getLogger("child").debug("born")
            os._exit(7)
        fates.add(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        count += 1
        time.sleep(0.08)
    say("children:", fates)


def make_sink(name):
    if name == "mlflow":
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        warnings.filterwarnings("ignore", "The filesystem tracking backend")
        return distlog.sinks.Mlflow(tracking_uri=Path("mlruns").absolute().as_uri())
    if name == "terminal":
        os.environ["TERM"] = "xterm"
        return distlog.sinks.Console(os.fdopen(os.openpty()[1], "w"))
    if name == "notify":
        refuser = socket.socket()
        refuser.bind(("127.0.0.1", 0))
        atexit.register(refuser.close)
        return distlog.sinks.Notify(f"json://127.0.0.1:{refuser.getsockname()[1]}")
    return name


@program("console", "tensorboard", "terminal", "notify", is_chatty=True)
@program("wandb", is_chatty=True)
@program("mlflow", is_chatty=True)
def forks_while_sinks_start(logger, *names):
    log = trained(logger, sinks=[make_sink(name) for name in names], timeout=90)
    log.images("image", torch.rand(2, 3, 8, 8))
    log.histogram("histogram", torch.rand(9))
    if "console" not in names:  # it would print several lines
        log.table("table", {"a": [1]})
    closing = threading.Thread(target=log.close)
    closing.start()
    fork_while(closing.is_alive)


ENCODERS = {
    "captions": lambda log: log.images("item", torch.rand(2, 3, 8, 8), captions=["a", "é"]),
    "colours": lambda log: log.images("item", torch.rand(2, 1, 8, 8), cmap="magma"),
    "gif": lambda log: log.video("item", torch.rand(1, 2, 3, 16, 16), format="gif"),
    "mp4": lambda log: log.video("item", torch.rand(1, 2, 3, 16, 16), format="mp4"),
    "audio": lambda log: log.audio("item", torch.rand(800), sample_rate=8000),
    "chart": lambda log: log.heatmap("item", torch.rand(3, 3)),
}


@program("captions", "gif", "audio")
@program("colours", "mp4", "chart")
def forks_while_encoders_start(logger, *names):
    log = trained(logger, system=True)
    for step, name in enumerate(names):
        ENCODERS[name](log)
        fork_while(lambda: not has_media(log, step + 1))  # noqa: B023


def has_media(log, count):
    events = Path("run/events.jsonl")
    written = events.read_text().count('"item"') if events.exists() else 0
    return isinstance(log, NoLogger) or written >= count


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 25

    def __getitem__(self, index):
        from PIL import Image

        return Image.new("L", (index + 1, 1)).width


@program(is_chatty=True)
def workers_import_pillow(logger):
    with logger("run", every=10) as log:
        log.images("first", torch.rand(2, 3, 8, 8), captions=["a", "b"])
        for _ in range(3):
            loader = torch.utils.data.DataLoader(Pictures(), num_workers=2, timeout=60)
            widths = [width.item() for width in loader]
        say(widths)
        train(log, 1, 25)


@program()
def children_are_signalled_at_birth(logger):
    log = trained(logger, 12)
    for number in [SIGTERM, signal.SIGKILL, signal.SIGHUP] * 10:
        child = forking.Process(target=time.sleep, args=(60,))
        child.start()
        os.kill(child.pid, number)
        child.join()
        say(child.exitcode)
    train(log, 13, 25)


@program(is_chatty=True)
def children_use_the_parents_logger_and_end_in_every_way(logger):
    log = trained(logger, 12)
    endings = [lambda: None, log.close, lambda: sys.exit(3), lambda: 1 / 0, lambda: send(SIGTERM)]
    for ending in [*endings, lambda: (send(SIGINT), time.sleep(60))]:
        if not (pid := os.fork()):
            train(log, 100, 130)
            log.error("from a child")
            ending()
            return
        say(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    train(log, 13, 25)


@program()
def a_thread_forks_while_the_loop_logs(logger):
    log = trained(logger, 0)
    log.scalar("other", 1)
    done = threading.Event()
    threading.Thread(target=lambda: (fork_while(lambda: False), done.set())).start()
    while not done.wait(0.001):
        log.scalar("other", 1)
        log.debug("busy")
    train(log, 1, 25)


class SlowToImport(distlog.sinks.Memory):
    def open(self, info):
        importlib.import_module("slow")


@program()
def ctrl_c_while_a_fork_waits_for_an_import(logger):
    Path("slow.py").write_text(
        "import os, sys, threading, time\nopen('begun', 'w').close()\n"
        "while 'fork' not in sys._current_frames()[threading.main_thread().ident].f_code"
        ".co_filename: time.sleep(0.01)\n"
        "time.sleep(0.1); os.kill(os.getpid(), 2); time.sleep(0.3)"
    )
    sys.path.insert(0, os.getcwd())
    log = trained(logger, sinks=[SlowToImport()])
    wait_for(lambda: isinstance(log, NoLogger) or Path("begun").exists())
    try:
        if not os.fork():
            os._exit(0)
        if isinstance(log, NoLogger):
            send(SIGINT)
        time.sleep(20)
    except KeyboardInterrupt:
        say("interrupted")


# Signals


@dies_of_sigterm("in Python")
@dies_of_sigterm("in a native call")
@dies_of_sigterm("inside a phase")
def sigterm(logger, where):
    log = trained(logger)
    atexit.register(say, "exit hooks must not run")
    try:
        if where == "in a native call":
            sigterm_during_a_native_call()
        with log.phase("val") if where == "inside a phase" else contextlib.nullcontext():
            send(SIGTERM)
            time.sleep(60)
    finally:
        say("nor this")


@program("SIGHUP", code=-signal.SIGHUP, status="terminated")
@program("SIGUSR1", code=-signal.SIGUSR1, status="terminated")
def another_deadly_signal(logger, name):
    trained(logger)
    native_call(lambda: (send(signal.Signals[name]), threading.Event().wait()))


@program()
def other_signals_are_ignored_or_handled(logger):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    with trained(logger, 12) as log, open("stacks", "w") as file:
        if signal.getsignal(signal.SIGUSR1) in (None, signal.SIG_DFL):  # as Lightning asks
            signal.signal(signal.SIGUSR1, lambda *args: say("requeue"))
        faulthandler.register(signal.SIGUSR2, file)
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.raise_signal(number)
        give_distlog_time_to_err()
        train(log, 13, 25)
    say("most recent call first" in Path("stacks").read_text())


@dies_of_sigterm()
def sigterm_inside_a_logger_call(logger):
    class Values(dict):
        def items(self):
            send(SIGTERM)
            time.sleep(60)

    values = Values(other=1)
    trained(logger).scalars(values)
    values.items()


@dies_of_sigterm(status="killed", rows=FINISHED_ROWS)
def sigterm_under_the_gil_with_signals_off(logger):
    log = trained(logger, signals=False)
    wait_for(lambda: has_written(log, FINISHED_ROWS))
    say(signal.getsignal(SIGTERM), signal.set_wakeup_fd(-1), faulthandler.is_enabled())
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    os.system(f"(sleep 0.5; kill {os.getpid()}) &")
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)


@dies_of_sigterm("before")
@dies_of_sigterm("after")
def sigterm_while_asyncio_owns_the_wake_up_descriptor(logger, when):
    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
        if when == "before":
            trained(logger)
        sigterm_during_a_native_call()

    if when == "after":
        trained(logger)
    asyncio.run(main())


@program("before")
@program("after")
def asyncio_handles_sigterm(logger, when):
    async def main(log):
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(SIGTERM, heard.set)
        log = log or trained(logger, 12)
        send(SIGTERM)
        await heard.wait()
        give_distlog_time_to_err()
        train(log, 13, 25)
        log.close()
        heard.clear()
        send(SIGTERM)
        say(await heard.wait())

    asyncio.run(main(trained(logger, 12) if when == "after" else None))


@program("before")
@program("after")
@program("chained")
def own_handler_goes_on(logger, how):
    def handler(*args):
        say("heard")
        if how == "chained" and callable(previous):
            previous(*args)

    previous = signal.signal(SIGTERM, handler) if how == "before" else None
    with trained(logger, 12) as log:
        previous = signal.signal(SIGTERM, handler)
        native_call(lambda: (send(SIGTERM), give_distlog_time_to_err()))
        train(log, 13, 25)
    send(SIGTERM)
    say(signal.getsignal(SIGTERM) is handler)


@program(code=143, status="crashed")
def own_handler_exits(logger):
    with trained(logger):
        signal.signal(SIGTERM, lambda *args: sys.exit(143))
        send(SIGTERM)
        time.sleep(60)


@dies_of_sigterm()
def own_handler_steps_aside_for_a_second_signal(logger):
    log = trained(logger, 12)
    previous = signal.signal(SIGTERM, lambda *args: signal.signal(SIGTERM, previous))
    send(SIGTERM)
    give_distlog_time_to_err()
    train(log, 13, 25)
    say("saved a checkpoint")
    sigterm_during_a_native_call()


@dies_of_sigterm("open")
@dies_of_sigterm("closed", status="finished")
def handlers_are_saved_and_restored(logger, state):
    log, (reading, writing) = trained(logger), os.pipe()
    os.set_blocking(writing, False)
    handler, descriptor = signal.signal(SIGTERM, signal.SIG_IGN), signal.set_wakeup_fd(writing)
    send(SIGTERM)
    if state == "closed":
        log.close()
    signal.signal(SIGTERM, handler), signal.set_wakeup_fd(descriptor)
    os.close(reading)
    say("restored")
    if state == "open":
        sigterm_during_a_native_call()
    send(SIGTERM)
    time.sleep(60)


@program("before", 15)
@program("after", 15)
@program("before", 2)
@program("after", 2)
def own_faulthandler(logger, when, number):
    with open("stacks", "w") as file:
        log = trained(logger) if when == "after" else None
        faulthandler.register(number, file, all_threads=False)
        with log or trained(logger):
            signal.raise_signal(number)
            give_distlog_time_to_err()
        signal.raise_signal(number)
    say(Path("stacks").read_text())


@program()
def ctrl_c_during_a_native_call_then_a_checkpoint(logger):
    log = trained(logger)
    try:
        native_call(lambda: (send(SIGINT), wait_for(lambda: has_written(log, ALL_ROWS))))
        time.sleep(60)
    except KeyboardInterrupt:
        say("saved a checkpoint")


@program("a message")
@program("a value")
def ctrl_c_ends_every_blocking_call(logger, begun_by):
    log, (reading, _), main = trained(logger, 0), os.pipe(), threading.get_ident()
    log.debug("hello") if begun_by == "a message" else log.scalar("other", 1)
    for block in [lambda: os.read(reading, 1), threading.Event().wait] * 2:
        try:
            threading.Timer(0.5, signal.pthread_kill, (main, SIGINT)).start()
            block()
        except KeyboardInterrupt:
            say("interrupted")
    train(log, 1, 25)


@program(code=-SIGINT, status="interrupted")
def ctrl_c_is_not_caught(logger):
    trained(logger)
    signal.raise_signal(SIGINT)


@program()
def ctrl_c_cancels_asyncio(logger):
    async def main():
        try:
            send(SIGINT)
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            say("cancelled")

    trained(logger)
    asyncio.run(main())


@program()
def a_handler_logs_while_the_loop_does(logger):
    log, heard, own = trained(logger, 0), [], logging.Logger("own")
    own.addHandler(log.handler)

    def handler(*args):
        heard.append(log.info("tick")), own.info("tock"), log.scalar("ticks", 1, op="sum")
        signal.setitimer(signal.ITIMER_REAL, 0.001 * (len(heard) < 300))

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    while len(heard) < 300:
        log.debug("busy"), own.debug("busy"), log.scalar("other", 1.0)
    train(log, 1, 25)
    log.close()
    if not isinstance(log, NoLogger):
        text = Path("run/logs/rank0.log").read_text()
        assert text.count("tick") == text.count("tock") == 300
        assert distlog.read("run").series("ticks") == {0: 300}


@program(11, code=-11, status="killed", rows=FINISHED_ROWS)
@program(6, code=-6, status="killed", rows=FINISHED_ROWS)
def fatal_signal(logger, number):
    log = trained(logger)
    wait_for(lambda: has_written(log, FINISHED_ROWS))
    signal.raise_signal(number)


# Streams


@program("blocked", rows={step: step for step in range(1, 1501)})
@program("broken", rows={step: step for step in range(1, 1501)})
@program("closed", rows={step: step for step in range(1, 1501)})
def stdout_and_stderr_are(logger, how):
    (reading, writing), output = os.pipe(), os.dup(1)
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, bytes(4096))
    os.set_blocking(writing, True)
    os.dup2(writing, 1), os.dup2(writing, 2)
    if how != "blocked":
        os.close(reading)
    if how == "closed":
        sys.stdout.close(), sys.stderr.close()
    log = logger("run", every=1, sinks="console", timeout=4)
    log.warning("before the start")
    log.scalar("broken", float("nan"))
    train(log, 1, 1500)
    os.write(output, b"trained\n")


# Exceptions and exits


def leave(how):
    if how == "StopIteration":
        next(iter([]))
    if how == "ArithmeticError":
        raise ArithmeticError("out of cheese")
    if how != "return":
        sys.exit(how)


@program("return")
@program(0)
@program("ArithmeticError", code=1, status="crashed")
@program("StopIteration", code=1, status="crashed")
def never_closes(logger, how):
    trained(logger)
    leave(how)


@program(0)
@program(1, code=1, status="crashed")
@program("a message", code=1, status="crashed")
@program("StopIteration", code=1, status="crashed")
def leaves_a_with_block(logger, how):
    with trained(logger):
        leave(how)


@program(3, code=3, status="crashed")
@program("StopIteration", code=1, status="crashed")
def closes_in_finally(logger, how):
    log = trained(logger)
    try:
        leave(how)
    finally:
        log.close()


@program()
def closes_when_the_data_ends(logger):
    log = trained(logger)
    try:
        leave("StopIteration")
    except StopIteration:
        log.close()


@program("before", code=1, status="crashed")
@program("after", code=1, status="crashed")
def own_excepthook(logger, when):
    log = trained(logger) if when == "after" else None
    sys.excepthook = lambda kind, error, trace: say("hook:", error)
    log = log or trained(logger)
    leave("ArithmeticError")


@program()
def prints_an_error_through_the_excepthook(logger):
    log = trained(logger, 12)
    sys.excepthook(ValueError, ValueError("a bad batch"), None)
    train(log, 13, 25)


@program("return", is_chatty=True)
@program("ArithmeticError", code=1, status="crashed", is_chatty=True)
def an_exit_hook_logs_and_saves(logger, how):
    def save():
        with log.timer("checkpoint"):
            log.scalar("saved", 1)
            say("saved a checkpoint")

    atexit.register(save)
    log = trained(logger)
    leave(how)


@program()
def a_thread_trains_after_the_main_one_has_ended(logger):
    def later():
        threading.main_thread().join()
        trained(logger)

    threading.Thread(target=later).start()


@program()
def a_model_that_holds_the_logger_is_copied(logger):
    model = torch.nn.Linear(1, 1)
    model.log = trained(logger, 5)
    train(copy.deepcopy(model).log, 6, 12)
    train(torch.optim.swa_utils.AveragedModel(model).module.log, 13, 25)


@program()
def the_job_copies_its_own_run(logger):
    log = trained(logger)
    if not isinstance(log, NoLogger):
        wait_for(lambda: has_written(log, FINISHED_ROWS))
        shutil.copytree("run", "copy", ignore=shutil.ignore_patterns("*.new", "*.tmp"))
        if not (pid := os.fork()):  # as another process sees it
            os._exit(distlog.read("run").status != "running")
        assert os.waitpid(pid, 0)[1] == 0
