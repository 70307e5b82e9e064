"""Two hosts on a bridge. Each has its own network, host name, process ids and working directory."""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.ranks import ROOT, until

# A range that is reserved for examples. No namespace here has a route to anything else.
ADDRESSES = {"node0": "192.0.2.10", "node1": "192.0.2.11"}
RANKS_PER_NODE = 2
PATIENCE = 240  # seconds, for anything that is certain to happen


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def name_the_hosts(folder):
    """In this mount namespace alone. Names are never looked up anywhere else."""
    lines = [f"{form}{at} {host}" for host, at in ADDRESSES.items() for form in ("", "::ffff:")]
    files = {"hosts": "\n".join(["127.0.0.1 localhost", *lines]), "nsswitch.conf": "hosts: files"}
    for name, text in files.items():
        (folder / name).write_text(text + "\n")
        subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self._agents = {}
        ip("link add switch type bridge", "link set switch up")
        for host, address in ADDRESSES.items():
            (folder / host).mkdir()
            ip(
                f"netns add {host}",
                f"link add {host} type veth peer name eth0 netns {host}",
                f"link set {host} master switch up",
                f"-n {host} address add {address}/24 dev eth0",
                f"-n {host} link set eth0 up",
                f"-n {host} link set lo up",
            )

    def remove(self):
        for host in ADDRESSES:
            if agent := self._agents.get(host):
                agent.kill()
                agent.wait()
                print(f"--- {host} ---\n{self.output(host)[-8000:]}")  # pytest shows it on failure
            ip(f"link delete {host}", f"netns delete {host}")
        ip("link delete switch")

    def start(self, host, options, directory, plan, **env):
        """A relative `directory` is one that the other host does not see."""
        inside = f"ip netns exec {host} unshare --uts --pid --fork --kill-child --mount-proc"
        named = ["sh", "-c", f'hostname {host} && "$@"', "-"]
        torchrun = f"-m torch.distributed.run --nproc-per-node={RANKS_PER_NODE} {options}"
        job = [Path(__file__).with_name("job.py"), self.folder, directory, json.dumps(plan)]
        with (self.folder / f"{host}.txt").open("a") as output:
            self._agents[host] = subprocess.Popen(
                [*inside.split(), *named, sys.executable, *torchrun.split(), *job],
                cwd=self.folder / host,
                env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "eth0"} | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def start_both(self, directory, plan, hosts=("node0", "node1")):
        """The first of `hosts` gets rank 0 and the store."""
        for place, host in enumerate(hosts):
            options = f"--nnodes=2 --node-rank={place} --master-addr={hosts[0]}"
            self.start(host, options, directory, plan)

    def unplug(self, host):
        """Packets vanish, and neither side is told."""
        ip(f"link set {host} nomaster")

    def plug_in(self, host):
        ip(f"link set {host} master switch")

    def power_off(self, host):
        self.unplug(host)
        self._agents[host].kill()
        self._agents[host].wait()

    def wait_for_pause(self, step, ranks=2 * RANKS_PER_NODE):
        def have_paused():
            assert all(agent.poll() is None for agent in self._agents.values()), "the job ended"
            return len(list(self.folder.glob(f"at-{step}-*"))) == ranks

        until(have_paused, PATIENCE)

    def go_on(self, step):
        (self.folder / f"go-{step}").touch()

    def wait_for_ranks_to_end(self, ranks, seconds=PATIENCE):
        def has_ended(rank):
            with (self.folder / f"life-{rank}").open() as life:
                try:
                    fcntl.flock(life, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
            return True

        until(lambda: all(map(has_ended, ranks)), seconds)

    def wait_for_success(self):
        assert [agent.wait(PATIENCE) for agent in self._agents.values()] == [0, 0]

    def output(self, host):
        return (self.folder / f"{host}.txt").read_text()
