"""Two-node jobs under real torchrun, compared with the truth. scripts/nodes-check runs these."""

import os
import socket
import sys
import time
from itertools import pairwise
from statistics import fmean

import pytest

import distlog
from tests.nodes.cluster import PATIENCE, Cluster, name_the_hosts
from tests.nodes.job import CHECKPOINTS, EVERY, STEPS, Plan, loss, tokens
from tests.support.ranks import run, until
from tests.support.readers import tensorboard_server

KEYS = ("loss", "seen", "total/tokens")
ALL_ROWS = sorted([*range(EVERY, STEPS + 1, EVERY), *CHECKPOINTS])
ROWS_BEFORE_35 = [step for step in ALL_ROWS if step < 35]


@pytest.fixture(scope="module", autouse=True)
def isolation(tmp_path_factory):
    if os.environ.get("DISTLOG_NODES_CHECK") != "isolated":
        pytest.exit("these change the network and /etc; run them with scripts/nodes-check")
    name_the_hosts(tmp_path_factory.mktemp("etc"))
    socket.sethostname("node0")  # runs are read where they were written


@pytest.fixture
def cluster(tmp_path):
    made = Cluster(tmp_path)
    yield made
    made.remove()


def truth(cluster, row_steps):
    """What one process would have written. A step that was trained twice counts as it was last."""

    def ranks(step):
        return range(int((cluster.folder / f"size-{step}-0").read_text()))

    expected = {key: {} for key in KEYS}
    for start, end in pairwise([0, *row_steps]):
        calls = [(step, rank) for step in range(start + 1, end + 1) for rank in ranks(step)]
        expected["loss"][end] = fmean(loss(*call) for call in calls)
        expected["seen"][end] = sum(tokens(*call) for call in calls)
        expected["total/tokens"][end] = sum(expected["seen"].values())
    return expected


def check(directory, expected, lacking=None):
    """`lacking` has the missing ranks of each row that should be marked."""
    found = distlog.read(directory)
    assert {key: found.series(key) for key in KEYS} == expected
    assert marked_rows(directory) == (lacking or {})
    with tensorboard_server(directory) as get:

        def drawn():
            [name] = get("runs")
            points = {key: get("plugin/scalars/scalars", run=name, tag=key) for key in KEYS}
            return {key: {step: value for _, step, value in points[key]} for key in KEYS}

        deadline = time.monotonic() + 15  # it shows what it has while it loads
        while drawn() != expected and time.monotonic() < deadline:
            time.sleep(0.2)
        assert drawn() == expected
    return found


def marked_rows(directory):
    return {row.step: row.missing for row in distlog.read(directory).rows if row.missing}


def alerts(directory, *kinds):
    return [alert for alert in distlog.read(directory).alerts if alert.kind in kinds]


def kinds_of_alerts(found):
    return {alert.kind for alert in found.alerts}


def shown_causes(directory):
    shown = run([sys.executable, "-m", "distlog", "show", directory], env={"COLUMNS": "200"})
    return [line for line in shown.splitlines() if line.startswith("cause")]


def wait_for_rows(directory, last):
    until(lambda: last in distlog.read(directory).series("seen"), PATIENCE)


def test_a_healthy_job(cluster):
    cluster.start_both("run", Plan())
    cluster.wait_for_success()
    found = check(cluster.folder / "node0/run", truth(cluster, ALL_ROWS))
    assert (found.status, found.alerts) == ("finished", [])
    assert list((cluster.folder / "node1").iterdir()) == []
    assert "distlog:" not in cluster.output("node0") + cluster.output("node1")


def test_the_other_node_dies(cluster):
    directory = cluster.folder / "node0/run"
    cluster.start_both("run", Plan(pauses=[35], timeout=20, collective_timeout=10))
    cluster.wait_for_pause(35)
    wait_for_rows(directory, 30)
    cluster.power_off("node1")
    cluster.go_on(35)
    cluster.wait_for_ranks_to_end([0, 1], seconds=30)

    expected = truth(cluster, ROWS_BEFORE_35)
    expected["loss"][35] = fmean(loss(step, rank) for step in range(31, 36) for rank in (0, 1))
    found = check(directory, expected, lacking={35: (2, 3)})
    [lost] = alerts(directory, "lost")
    assert (lost.ranks, lost.hosts, lost.step) == ((2, 3), ("node1",), 35)
    assert found.status in ("crashed", "terminated")  # by which rank gave up first
    assert "ranks 2-3 on node1" in shown_causes(directory)[0]


def test_the_writers_node_dies(cluster):
    """It takes the store with it. The other ranks must still end as soon as their script does."""
    directory = cluster.folder / "node0/run"
    cluster.start_both("run", Plan(pauses=[35], collective_timeout=10))
    cluster.wait_for_pause(35)
    wait_for_rows(directory, 30)
    time.sleep(2)  # a sink may be a second behind
    cluster.power_off("node0")
    cluster.go_on(35)
    cluster.wait_for_ranks_to_end([2, 3], seconds=30)
    found = check(directory, truth(cluster, ROWS_BEFORE_35))
    assert (found.status, found.alerts) == ("killed", [])
    assert "rank 0 on node0" in shown_causes(directory)[0]


def train_apart(cluster, timeout):
    """From step 25 to step 45, the nodes cannot hear each other."""
    cluster.start_both("run", Plan(pauses=[25, 45], timeout=timeout, apart=[*range(26, 46)]))
    cluster.wait_for_pause(25)
    wait_for_rows(cluster.folder / "node0/run", 23)
    cluster.unplug("node1")
    cluster.go_on(25)
    cluster.wait_for_pause(45)
    return cluster.folder / "node0/run"


def test_a_short_partition(cluster):
    directory = train_apart(cluster, timeout=30)
    time.sleep(5)
    assert max(distlog.read(directory).series("loss")) == 23
    cluster.plug_in("node1")
    wait_for_rows(directory, 40)
    cluster.go_on(45)
    cluster.wait_for_success()
    found = check(directory, truth(cluster, ALL_ROWS))
    assert (found.status, found.alerts) == ("finished", [])


def test_a_long_partition(cluster):
    directory = train_apart(cluster, timeout=8)
    [lost] = until(lambda: alerts(directory, "lost"), PATIENCE)
    assert (lost.ranks, lost.hosts) == ((2, 3), ("node1",))
    until(lambda: marked_rows(directory) == {30: (2, 3), 40: (2, 3)})
    assert [max(distlog.read(directory).series(key)) for key in KEYS] == [40, 23, 23]

    cluster.plug_in("node1")
    wait_for_rows(directory, 40)
    cluster.go_on(45)
    cluster.wait_for_success()
    found = check(directory, truth(cluster, ALL_ROWS))
    assert sorted(rank for one in alerts(directory, "returned") for rank in one.ranks) == [2, 3]
    assert kinds_of_alerts(found) <= {"late", "lost", "returned", "store"}
    assert (found.status, shown_causes(directory)) == ("finished", [])


def rendezvous(host, nodes):
    return (
        f"--nnodes={nodes} --max-restarts=1 --rdzv-backend=c10d --rdzv-endpoint={host}:29400 "
        "--rdzv-id=job --rdzv-conf=last_call_timeout=1"
    )


def test_max_restarts(cluster):
    directory = cluster.folder / "node0/run"
    for host in ("node0", "node1"):
        cluster.start(host, rendezvous("node0", 2), "run", Plan(pauses=[35], dies_at=35))
    cluster.wait_for_pause(35)
    wait_for_rows(directory, 30)
    cluster.go_on(35)
    cluster.wait_for_success()
    found = check(directory, truth(cluster, ALL_ROWS))
    assert ([one["start_step"] for one in found.attempts], found.status) == ([0, 23], "finished")
    [lost] = alerts(directory, "lost")
    assert (lost.ranks, lost.hosts) == ((3,), ("node1",))
    assert {alert.attempt for alert in found.alerts} == {0}
    assert kinds_of_alerts(found) <= {"lost", "crash", "signal"}


def writers(found):
    return [(one["writer"]["host"], one["start_step"], one["status"]) for one in found.attempts]


def test_an_elastic_resize_that_moves_the_writer(cluster):
    directory = cluster.folder / "shared"

    def start(host):
        # Otherwise torch looks for the store on the new rank 0's host, where there is none.
        own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        cluster.start(host, rendezvous("node1", "1:2"), directory, Plan(pauses=[35]), **own_store)

    start("node1")
    cluster.wait_for_pause(35, ranks=2)
    start("node0")
    cluster.wait_for_pause(35, ranks=4)
    cluster.go_on(35)
    cluster.wait_for_success()
    found = check(directory, truth(cluster, ALL_ROWS))
    assert writers(found) == [("node1", 0, "terminated"), ("node0", 23, "finished")]
    assert [one["world_size"] for one in found.attempts] == [2, 4]
    assert kinds_of_alerts(found) == {"signal"}


def test_skewed_clocks(cluster):
    """node1 is five minutes behind: as the other node, then after a power cut as the writer."""
    directory = cluster.folder / "shared"
    plan = Plan(pauses=[35], slow_clock_on="node1")
    cluster.start_both(directory, plan)
    cluster.wait_for_pause(35)
    wait_for_rows(directory, 30)
    for host in ("node0", "node1"):
        cluster.power_off(host)
    cluster.wait_for_ranks_to_end(range(4))
    for host in ("node0", "node1"):
        cluster.plug_in(host)
    cluster.go_on(35)
    cluster.start_both(directory, plan, hosts=("node1", "node0"))
    cluster.wait_for_success()
    found = check(directory, truth(cluster, ALL_ROWS))
    assert (writers(found), found.alerts) == (
        [("node0", 0, "killed"), ("node1", 23, "finished")],
        [],
    )
    assert all(0 <= seconds < 300 for seconds in found.time_spent.values())
