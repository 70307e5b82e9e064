"""`state_dict()` alone is enough, and an ending keeps every rank's window."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import distlog
from distlog import sinks
from distlog.logger import live
from distlog.logger.health import job_watch
from distlog.logger.health.deaths import DeathWatch
from distlog.logger.send import mailbox
from distlog.logger.send.cutter import Cutter
from distlog.logger.send.messages import Answer
from distlog.logger.state import unpack_state
from distlog.logger.write import checkpoints, points
from distlog.logger.write.roster import Roster
from tests.support.fake_device import FakeDevice
from tests.support.logs import alerts, has_cut_its_windows, quiet, rows_of, written
from tests.support.ranks import Job, on_ranks, until

pytestmark = pytest.mark.ranks


def run_to(log, last, tokens=10, *, in_step=True):
    while log.global_step < last:
        log.scalar("n", 1, op="sum")
        log.scalar("loss", 1.0 + log.global_step + 100 * distlog.rank())
        if in_step and dist.is_initialized():
            dist.barrier()
        log.step(tokens=tokens)


def totals_of(state):
    return unpack_state(state)[1].amounts


def save_and_die(rank, directory, saver):
    log = quiet(directory, every=50)
    run_to(log, 63)
    log.scalar("score", rank)
    dist.barrier()
    if rank == saver:
        (directory / "state").write_text(json.dumps(log.state_dict()))
        for pid in json.loads(until(lambda: Path("pids").exists() and Path("pids").read_text())):
            if pid != os.getpid():
                os.kill(pid, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    run_to(log, 64)  # records for the next step, and waits in the collective


def resume(rank, directory, state):
    with quiet(directory, every=50) as log:
        log.load_state_dict(state)
        run_to(log, 100, tokens=100)


@pytest.mark.parametrize("saver", [0, 1])
def test_one_rank_saves_while_the_other_is_in_a_collective_and_all_die(tmp_path, saver):
    with Job(2, save_and_die, tmp_path, saver) as job:
        (job.folder / "pids").write_text(json.dumps([process.pid for process in job.ranks]))
        assert job.wait() == [-signal.SIGKILL] * 2
    state = json.loads((tmp_path / "state").read_text())
    on_ranks(2, resume, tmp_path, state)
    run = distlog.read(tmp_path)
    assert (run.series("n"), run.series("score")) == ({50: 100, 63: 26, 100: 74}, {63: 0.5})
    assert (run.series("loss"), run.alerts) == ({50: 75.5, 63: 107, 100: 132}, [])
    assert run.series("total/tokens") == {50: 1000, 63: 1260, 100: 8660}


def in_a_new_directory(rank, root):
    with quiet(root / "first", every=50) as log:
        run_to(log, 10, tokens=1000)
        dcp.save({"log": log}, checkpoint_id=root / "checkpoint")
    with quiet(root / "second", every=50) as log:
        dcp.load({"log": log}, checkpoint_id=root / "checkpoint")
        again = log.state_dict()
        run_to(log, 15, tokens=100)
    return totals_of(again), rank == 0 and totals_of(log.state_dict())


def ahead(rank, root):
    with quiet(root, every=50) as log:
        run_to(log, [20, 40][rank], in_step=False)
        dist.barrier()
        state = log.state_dict() if rank == 0 else None
        found = written(root, "n")
        dist.barrier()
        run_to(log, 50, in_step=False)
    return state and (totals_of(state), found)


def ahead_by_a_row(rank, root):
    with quiet(root, every=50) as log:
        run_to(log, [20, 60][rank], in_step=False)
        if rank == 1:
            log.flush()
            until(lambda: has_cut_its_windows(log))
        dist.barrier()
        state = log.state_dict() if rank == 0 else None
        dist.barrier()
        run_to(log, 60, in_step=False)
    return state and totals_of(state)


def before_another_validates(rank, root):
    memory = sinks.Memory()
    with pytest.MonkeyPatch.context() as patch, quiet(root, every=2, sinks=memory) as log:
        patch.setattr(points, "QUIET", 100)
        run_to(log, 2)
        for turn in range(2):
            if turn == rank:
                with log.phase("val"):
                    log.scalar("loss", 1 + 2 * rank)
                log.state_dict()
                found = written(root, "val/loss")
            dist.barrier()
    return found, [row.values["val/loss"] for row in rows_of(memory) if "val/loss" in row.values]


def ahead_of_its_device(rank, root):
    """Rank 1 has launched step 21, whose collective waits on the device for rank 0."""
    with pytest.MonkeyPatch.context() as patch:
        stream = FakeDevice(patch).stream
        with quiet(root, every=50) as log:
            for step in range(1, 23):
                if step == 21 + rank:
                    dist.barrier()
                    state = log.state_dict() if rank == 0 else None
                    found = written(root, "n")
                    dist.barrier()
                log.scalar("n", torch.ones(()), op="sum")
                log.step(tokens=10)
                if (rank, step) != (1, 21):
                    stream.run()
    return state and (unpack_state(state)[1], found)


def left_behind(rank, root):
    """Rank 1 is stuck at step 10, and is still there when the writer ends at 30."""
    with contextlib.suppress(ArithmeticError), quiet(root, every=10, timeout=1) as log:
        for step in range(1, 11 if rank else 31):
            run_to(log, step, in_step=False)
            if step % 10 == 0:
                log.scalar("point", 1, op="sum", step=step)
        if rank == 0:
            until(lambda: 30 in written(root))
            raise ArithmeticError
        dist.barrier()
    if rank == 0:
        dist.barrier()


def behind(rank, root):
    with quiet(root, every=50) as log:
        run_to(log, 19)
        time.sleep(0.7 * rank)
        run_to(log, 20, in_step=False)
        state = log.state_dict() if rank == 0 else None
        found = written(root, "n")
        dist.barrier()
    return state and (totals_of(state), found)


def uneven(rank, root):
    with quiet(root, every=50) as log:
        run_to(log, 10 - rank, in_step=False)
        dist.barrier()
        totals = unpack_state(log.state_dict())[1]
        dist.barrier()
    return totals.amounts, totals.is_exact


def at_every_step(rank, root):
    found = []
    with quiet(root, every=50) as log:
        for step in range(1, 31):
            run_to(log, step)
            found.append((totals_of(log.state_dict())["tokens"], written(root, "n").get(step)))
    return found


def never_answers(rank, root):
    checkpoints.PATIENCE, patience = 0.3, checkpoints.PATIENCE
    with quiet(root, every=50) as log:
        run_to(log, [20, 10][rank], in_step=False)
        dist.barrier()
        state = log.state_dict() if rank == 0 else None
        rows = rank == 0 and distlog.read(root).rows
        dist.barrier()
        checkpoints.PATIENCE = patience
        run_to(log, 20, in_step=False)
    return state, rows


def without_a_writer(rank, root):
    with pytest.MonkeyPatch.context() as patch, quiet(root, timeout=1) as log:
        patch.setattr(live, "_LONGEST_SAVE", 600)
        run_to(log, 3 * rank, in_step=False)
        state = log.state_dict()
        dist.barrier()
    return state


def different_schedules(rank, root):
    with quiet(root, every=[5, 10][rank]) as log:
        run_to(log, 20)


def writer_after_the_group(rank, root):
    before = quiet(root)
    with quiet(root / "used", name="used") as log:
        run_to(log, 1)
        dist.barrier()
        dist.destroy_process_group()
        while_live = log.is_writer
    before.close()
    return while_live, log.is_writer, before.is_writer


def on_a_file_store(rank, root):
    root.mkdir(exist_ok=True)
    dist.init_process_group("gloo", f"file://{root}/store", world_size=2, rank=rank)
    mailbox.heartbeat_interval = lambda ranks: 60  # so only its bell tells a rank of a request
    found = []
    with quiet(root / "run", every=50) as log:
        for saver in (0, 1, 0):
            run_to(log, log.global_step + 10)
            if rank == saver:
                found.append(totals_of(log.state_dict())["tokens"])
            dist.barrier()
    return found


CASES = [in_a_new_directory, ahead, ahead_by_a_row, behind, uneven, at_every_step, never_answers]
CASES += [ahead_of_its_device, left_behind, without_a_writer, different_schedules]
CASES += [writer_after_the_group, on_a_file_store, before_another_validates]


def run_cases(rank, root):
    return {case.__name__: case(rank, root / case.__name__) for case in CASES}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    results = on_ranks(2, run_cases, root)
    return {name: (root / name, *(own[name] for own in results)) for name in results[0]}


def test_totals_travel_in_a_sharded_checkpoint(cases):
    root, first, second = cases["in_a_new_directory"]
    assert (first, second[0]) == (({"tokens": 20_000}, {"tokens": 21_000}), {"tokens": 20_000})
    assert (written(root / "second", "total/tokens"), alerts(root / "second")) == ({15: 21_000}, [])


def test_a_rank_that_is_ahead_cuts_its_window_at_the_checkpoint(cases):
    root, result, _ = cases["ahead"]
    assert (result, written(root, "n")) == (({"tokens": 400}, {20: 40}), {20: 40, 50: 60})


def test_a_rank_that_is_a_whole_row_ahead_still_gives_its_total(cases):
    root, totals, _ = cases["ahead_by_a_row"]
    assert (totals, written(root, "n")) == ({"tokens": 400}, {50: 100, 60: 20})


def test_a_checkpoint_gives_sinks_no_share_of_a_validation(cases):
    _, first, second = cases["before_another_validates"]
    assert (first, second[0]) == (({2: 1}, [2]), {2: 2})


def test_a_rank_whose_device_holds_a_later_step_answers(cases):
    root, (totals, found), _ = cases["ahead_of_its_device"]
    assert (totals.amounts, totals.is_exact, found) == ({"tokens": 400}, True, {20: 40})
    assert (written(root, "n"), alerts(root)) == ({20: 40, 22: 4}, [])


def test_rows_still_lack_a_rank_that_had_not_got_there_at_the_ending(cases):
    run = distlog.read(cases["left_behind"][0])
    assert (run.series("n"), run.series("point")) == ({10: 20}, {10: 2})
    assert run.series("total/tokens") == {10: 200}
    assert {row.step for row in run.rows if row.missing == (1,)} == {20, 30}


def test_a_rank_that_is_behind_is_waited_for(cases):
    assert cases["behind"][1] == ({"tokens": 400}, {20: 40})


def test_ranks_with_uneven_epochs_do_not_wait_for_each_other(cases):
    root, first, second = cases["uneven"]
    assert (first, second) == (({"tokens": 190}, True), ({"tokens": 180}, True))
    assert (sum(written(root, "n").values()), alerts(root)) == (19, [])


def test_every_step_may_be_a_checkpoint(cases):
    _, first, second = cases["at_every_step"]
    assert first == second == [(20 * step, 2) for step in range(1, 31)]


def test_without_a_rank_it_returns_what_it_knows_and_the_resume_says_so(cases, tmp_path):
    root, (state, [row]), _ = cases["never_answers"]
    assert (row.step, row.missing, "loss" in row.values) == (20, (1,), True)
    assert not {"n", "total/tokens", "rate/tokens"} & row.values.keys()
    assert (written(root, "n"), written(root, "total/tokens")) == ({20: 40}, {20: 400})
    with quiet(tmp_path) as log:
        log.load_state_dict(state)
        run_to(log, 21)
    assert ["did not answer" in alert.message for alert in alerts(tmp_path)] == [True]


def test_a_writer_that_has_not_started_in_time_is_not_waited_for(cases):
    assert cases["without_a_writer"][2] == {"format": 1, "step": 3}


def test_an_older_position_does_not_undo_an_answer():
    roster = Roster([0, 1], 30)
    checkpoints.Checkpoints(roster).note_answer(1, Answer(1, 20, {}, False))
    roster.report(1, mailbox.Position(19), 0)
    assert roster.counts[1] == 20


def test_ranks_with_different_schedules_give_whole_rows_and_one_alert(cases):
    root = cases["different_schedules"][0]
    assert written(root, "n") == {5: 10, 10: 10, 15: 10, 20: 10}
    [alert] = alerts(root)
    assert (alert.kind, "5 on rank 0 but 10 on rank 1" in alert.message) == ("step_mismatch", True)


def test_only_the_writer_is_the_writer_once_the_group_has_gone(cases):
    assert cases["writer_after_the_group"][1:] == ((True,) * 3, (False,) * 3)


def test_ranks_hear_of_a_checkpoint_at_once_on_a_file_store(cases):
    assert cases["on_a_file_store"][1:] == ([200, 600], [400])


@pytest.mark.parametrize(("now", "is_due"), [(1, False), (60, True)])
def test_a_rank_that_has_never_logged_is_awaited_only_at_the_start(now, is_due):
    roster = Roster([0, 1], 30)
    roster.leave(0)
    asked = checkpoints.Checkpoints(roster)
    asked.ask(0, 10, print, now)
    assert bool(asked.take_due(now, lambda checkpoint: False)) == is_due


@pytest.mark.parametrize(
    ("count", "now", "is_due"), [(4, 10, True), (5, 10, False), (5, 100, True)]
)
def test_a_late_rank_is_awaited_if_it_is_alive_and_has_got_there(count, now, is_due):
    roster = Roster([1], 30)
    roster.newest_count = 5
    roster.give_up_on([1])
    roster.report(1, mailbox.Position(count, count), 9)
    asked = checkpoints.Checkpoints(roster)
    asked.ask(0, 5, print, now)
    assert bool(asked.take_due(now, lambda checkpoint: False)) == is_due


def close_without_hearing_of_the_checkpoint(rank, directory):
    checkpoints.PATIENCE = 0.1
    if rank == 1:
        Cutter.serve = lambda *requests: None
    with quiet(directory, every=50) as log:
        run_to(log, 5)
        log.scalar("score", 1 + rank, op="sum")
        if rank == 0:
            log.state_dict()
        run_to(log, 6)


def test_a_score_is_not_split_by_a_checkpoint_that_one_rank_missed(tmp_path):
    on_ranks(2, close_without_hearing_of_the_checkpoint, tmp_path)
    run = distlog.read(tmp_path)
    assert (run.series("score"), sum(run.series("n").values())) == ({5: 3}, 12)


def test_a_state_is_plain_data_with_the_keys_that_it_always_had(tmp_path):
    with quiet(tmp_path) as log:
        log.step(flops=10**30 + 1, samples=0.5)
        torch.save(log.state_dict(), tmp_path / "state")
    state = torch.load(tmp_path / "state", weights_only=True)
    assert (state.keys(), state["step"]) == ({"format", "step"}, 1)
    with quiet(tmp_path / "next") as log:
        for damaged in ("{", '{"version": 3}', 2):
            with pytest.raises(ValueError, match=r"damaged|upgrade"):
                log.load_state_dict(state | {"format": damaged})
        log.load_state_dict(state)
        log.step(flops=1)
    row = distlog.read(tmp_path / "next").rows[0].values
    assert (row["total/flops"], row["total/samples"]) == (10**30 + 2, 0.5)


def writer_ends(rank, directory, how):
    with quiet(directory, every=50) as log:
        run_to(log, 30, tokens=12)
        if rank == 0 and how == "raises":
            raise ArithmeticError
        if rank == 0:
            os.kill(os.getpid(), how)
            time.sleep(60)
        dist.barrier(dist.new_group([1], use_local_synchronization=True))
        time.sleep(60)  # as in a collective, it makes no Logger call


@pytest.mark.parametrize("how", ["raises", signal.SIGTERM])
def test_the_live_ranks_windows_reach_the_writers_last_row(tmp_path, how):
    with Job(2, writer_ends, tmp_path, how) as job:
        job.wait([0])
    [row] = distlog.read(tmp_path).rows
    assert (row.step, row.ranks, row.missing) == (30, 2, ())
    assert (row.values["n"], row.values["total/tokens"]) == (60, 720)


def lose_a_rank(rank, directory):
    log = quiet(directory, every=10, timeout=3)
    run_to(log, 10)
    log.state_dict()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    run_to(log, 20, in_step=False)
    until(lambda: 20 in written(directory))
    log.close()


def test_a_row_that_lacks_a_rank_has_no_sums_and_is_no_base(tmp_path):
    with Job(2, lose_a_rank, tmp_path) as job:
        job.results([0])
    run = distlog.read(tmp_path)
    assert [(row.step, row.missing) for row in run.rows] == [(10, ()), (20, (1,))]
    assert (run.series("n"), run.series("total/tokens")) == ({10: 20}, {10: 200})
    [lost] = alerts(tmp_path, "lost")
    assert (lost.ranks, lost.since, len(lost.hosts)) == ((1,), 10, 1)
    with quiet(tmp_path, start_step=20) as log:
        run_to(log, 21)
    assert written(tmp_path, "total/tokens")[21] == 410
    assert "steps 11-20" in alerts(tmp_path, "resume")[0].message


@pytest.mark.parametrize(("polled", "expected"), [(3.9, ["lost"]), (2, [])])
def test_a_death_that_is_first_seen_at_the_ending_is_named(polled, expected):
    roster = Roster([0, 1], 30)
    roster.report(1, mailbox.Position(10), 0)
    found, _ = DeathWatch(roster, 1, lambda rank: False).check(0, polled, 4, final=True)
    assert [finding.kind for finding in found] == expected


def come_back(rank, directory):
    job_watch.machine_id = lambda: "another host"  # so only its silence can tell
    memory = sinks.Memory()
    with quiet(directory, every=10, timeout=2, sinks=memory) as log:
        run_to(log, 10)
        log.state_dict()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        run_to(log, 30, in_step=False)
        until(lambda: 30 in written(directory, "total/tokens"))
    return rows_of(memory)


def test_a_rank_that_comes_back_corrects_every_sink_and_was_not_lost(tmp_path):
    with Job(2, come_back, tmp_path) as job:
        until(lambda: 30 in written(tmp_path) and alerts(tmp_path, "lost"))
        os.kill(job.ranks[1].pid, signal.SIGCONT)
        rows = job.results()[0]
    run = distlog.read(tmp_path)
    assert [(row.step, row.missing) for row in rows[:3]] == [(10, ()), (20, (1,)), (30, (1,))]
    assert {row.step: row.values for row in rows} == {row.step: row.values for row in run.rows}
    assert run.series("total/tokens") == {10: 200, 20: 400, 30: 600}
    assert {alert.kind for alert in run.alerts} - {"late"} == {"returned"}
