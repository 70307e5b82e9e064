"""What logging everything at every step costs a DDP loop."""

import itertools
import time

import torch

import distlog
from scripts.bench.turns import (
    compare,
    default_sinks,
    has,
    make_fabric,
    repeated,
    say,
    take_turns,
    threads_cpu,
)

KEYS = ["loss", *(f"key{i}" for i in range(19))]  # the loss is watched
ROUNDS, STEPS, WARM_UP, EVERY = 15, 150, 50, 10


class Loop:
    def __init__(self):
        layers = [torch.nn.Linear(256, 256) for _ in range(4)]
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-6)
        self.batch = torch.rand(512, 256)
        for _ in range(4):  # sizes the batch for an 18 ms step
            took = distlog.reduce(repeated(lambda: self.backward(self.forward()[0]), 20)())
            self.batch = torch.rand(round(len(self.batch) * 0.018 / took), 256)

    def forward(self):
        output = self.model(self.batch)
        return output.square().mean(), dict(zip(KEYS, output.detach()[0], strict=False))

    def backward(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def timed(step):
    repeated(step, WARM_UP)()
    return repeated(step, STEPS)()


def with_distlog(loop, directory, costs):
    """A new Logger for each turn, so that none of its threads runs in the others' turns."""
    in_calls, rows = 0, len(loop.batch)

    def step():
        nonlocal in_calls
        times = [time.thread_time()]
        with log.timer("forward"):
            times.append(time.thread_time())
            loss, values = loop.forward()
            times.append(time.thread_time())
        with log.timer("backward"):
            times.append(time.thread_time())
            loop.backward(loss)
            times.append(time.thread_time())
        log.scalars(values, weight=rows)
        log.step(samples=rows)
        times.append(time.thread_time())
        in_calls += sum(times[1::2]) - sum(times[::2])

    with distlog.Logger(directory, every=EVERY, sinks=default_sinks()) as log:
        repeated(step, WARM_UP)()
        in_calls, before = 0, threads_cpu()
        per_step = repeated(step, STEPS)()
        costs.append([in_calls / STEPS, (threads_cpu() - before) / STEPS, per_step])
    return per_step


def with_floor(loop, costs):
    """The least that any logger must do: copy the values, and read a clock for each timer."""
    in_calls = 0

    def step():
        nonlocal in_calls
        times = [time.thread_time()]
        time.perf_counter()
        times.append(time.thread_time())
        loss, values = loop.forward()
        times.append(time.thread_time())
        time.perf_counter(), time.perf_counter()
        times.append(time.thread_time())
        loop.backward(loss)
        times.append(time.thread_time())
        time.perf_counter()
        torch.stack(list(values.values()))
        times.append(time.thread_time())
        in_calls += sum(times[1::2]) - sum(times[::2])

    repeated(step, WARM_UP)()
    in_calls = 0
    per_step = repeated(step, STEPS)()
    costs.append(in_calls / STEPS)
    return per_step


def with_fabric(loop, directory):
    from lightning_fabric.loggers import TensorBoardLogger
    from torchmetrics import MeanMetric

    fabric = make_fabric(loggers=TensorBoardLogger(directory))
    metrics, counter = (
        {key: MeanMetric() for key in (*KEYS, "forward", "backward")},
        itertools.count(1),
    )

    def step():
        began = time.perf_counter()
        loss, values = loop.forward()
        middle = time.perf_counter()
        loop.backward(loss)
        values |= {"forward": middle - began, "backward": time.perf_counter() - middle}
        for key, value in values.items():
            metrics[key].update(value, len(loop.batch))
        if (count := next(counter)) % EVERY == 0:
            fabric.log_dict({key: metric.compute() for key, metric in metrics.items()}, count)
            for metric in metrics.values():
                metric.reset()

    return lambda: timed(step)


def main(scratch):
    loop, costs, floors, turns = Loop(), [], [], itertools.count()
    plain = {"no logging": lambda: timed(lambda: loop.backward(loop.forward()[0]))}
    ours = {"distlog": lambda: with_distlog(loop, scratch / str(next(turns)), costs)}
    floor = {"the floor": lambda: with_floor(loop, floors)}
    results = take_turns(plain | ours | floor, ROUNDS)  # turns differ by more than logging costs
    compare("a DDP step with 20 scalars and two timers", results, overhead=["no logging"])
    shares = torch.tensor([[calls / step, threads / step] for calls, threads, step in costs[1:]])
    for rank, (calls, threads) in enumerate(distlog.gather(shares.median(0, True).values).tolist()):
        say(f"    rank {rank}'s CPU over the step: {calls:.2%} in calls, {threads:.2%} in threads")
    cpu = {"distlog": [calls + threads for calls, threads, _ in costs[1:]], "the floor": floors[1:]}
    compare("the writer's CPU for that step, in calls and threads", cpu, within=["the floor"])
    if has("lightning_fabric", "torchmetrics"):
        peer = "Fabric, torchmetrics and TensorBoard"
        results = take_turns(plain | {peer: with_fabric(loop, scratch / "peer")}, rounds=11)
        compare(f"the same with {peer}", results, own=peer, overhead=["no logging"])
