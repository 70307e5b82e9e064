import email
import email.policy
import logging
import math
import sys
from unittest import mock

import pytest
from aiosmtpd.controller import Controller

from distlog import sinks
from distlog.sinks import notify
from tests.support.logs import alerts, quiet
from tests.support.ranks import free_port, on_ranks, until
from tests.support.readers import replay


class Mailbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    @property
    def subjects(self):
        return [mail["Subject"].removeprefix("run ") for mail in self]


def url_at(port):
    return f"mailto://127.0.0.1:{port}?from=job@example.com&to=sekrit@example.com&format=text"


@pytest.fixture
def mailbox():
    mailbox = Mailbox()
    server = Controller(mailbox, hostname="127.0.0.1", port=free_port(), ready_timeout=60)
    server.start()
    mailbox.url = url_at(server.port)
    yield mailbox
    server.stop()


def get_into_trouble(rank, directory, url):
    with quiet(directory, sinks=sinks.Notify(url), timeout=120) as log:
        for step in range(25):
            log.scalar("grad_norm/total", math.inf)
            log.scalar("sometimes", math.nan if step % 10 else 1)
            log.scalar("loss", math.nan if rank and step > 5 else 1)
            log.step()
            if rank == 1:
                log.critical("on fire")
                log.error("merely warm")


@pytest.mark.ranks
def test_what_is_sent_and_how_often(tmp_path, mailbox):
    on_ranks(2, get_into_trouble, tmp_path / "run", mailbox.url)
    first, *trouble, last = mailbox.subjects
    assert (first, last) == ("started", "finished")
    assert sorted(trouble) == ["has a critical message"] * 3 + ["has non-finite values"]
    bodies = {mail["Subject"]: mail.get_content() for mail in mailbox}
    assert bodies["run has non-finite values"].startswith("loss: 10 rows in a row, up to step 16")
    assert bodies["run has a critical message"].startswith("Rank 1: on fire")


def test_a_stall_and_a_crash(tmp_path, mailbox):
    log = quiet(tmp_path / "run", sinks=sinks.Notify([mailbox.url]), stall_after=0.1)
    with pytest.raises(KeyError), log:
        log.step()
        until(lambda: len(mailbox) == 2)
        raise KeyError("oops")
    until(lambda: len(mailbox) == 3)
    assert mailbox.subjects == ["started", "has stalled", "crashed"]
    assert "KeyError: 'oops'" in mailbox[2].get_content()


def test_urls_reach_no_file_or_console_even_when_sending_fails(
    tmp_path, monkeypatch, capfd, caplog
):
    caplog.set_level(logging.DEBUG)
    urls = [url_at(free_port()), "nonsense://sekrit"]
    monkeypatch.setattr(sys, "argv", ["train.py", "--tell", urls[0]])
    log = quiet(tmp_path, sinks=["console", sinks.Notify(urls)], config={"tell": urls})
    log.info("telling %s", urls[0])
    log.close()
    output = "".join(capfd.readouterr())
    assert "could not deliver" in output and "URL number 2" in output
    assert "sekrit" not in output + caplog.text
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"sekrit" in p.read_bytes()]
    assert alerts(tmp_path) == []


def test_the_rate_limit_counts_what_it_held_back(tmp_path, mailbox, monkeypatch):
    now = [0]
    monkeypatch.setattr(notify, "time", mock.Mock(monotonic=lambda: now[0]))

    def records():
        yield from (alert(kind, 0) for kind in ["spike"] * 4 + ["stall", "spike"])
        now[0] = 600
        yield from [alert("spike", 0)] * 2

    replay(sinks.Notify(mailbox.url), tmp_path / "run", records())
    assert mailbox.subjects[1:-1] == ["has a spike"] * 3 + ["has stalled"] + ["has a spike"] * 2
    assert "2 more were not sent" in mailbox[5].get_content()
    assert sum("not sent" in mail.get_content() for mail in mailbox) == 1


def alert(kind, rank, signal=None):
    return sinks.Alert(kind, 10, (rank,), f"rank {rank}", signal=signal)


def row(step):
    return sinks.Row(step, {"loss": 1.0})


SIGINT = alert("signal", 0, "SIGINT")
SIGTERM = alert("signal", 0, "SIGTERM")
LOST_AND_BACK = ["lost a rank", "has a lost rank back"]


@pytest.mark.parametrize(
    ("records", "subjects"),
    [
        (
            [alert("spike", 0), alert("hardware", 0), alert("late", 0)],
            ["has a spike", "has a hardware fault", "finished"],
        ),
        ([alert("lost", 1), alert("crash", 2), row(11), SIGTERM], ["lost a rank"]),
        ([alert("crash", 1), alert("crash", 2), row(11), SIGTERM], ["crashed"]),
        ([SIGTERM, row(11), alert("signal", 1), alert("signal", 2)], ["was stopped"]),
        ([SIGINT, row(10), alert("signal", 1)], ["was stopped"]),
        ([SIGINT, alert("signal", 1, "SIGINT"), row(11)], ["was stopped", "finished"]),
        ([SIGINT, row(11), SIGTERM], ["was stopped", "was stopped"]),
        ([SIGINT, alert("crash", 0)], ["was stopped", "crashed"]),
        ([alert("lost", 1), alert("returned", 1)], [*LOST_AND_BACK, "finished"]),
        ([alert("lost", 1), alert("crash", 2), alert("returned", 1)], [*LOST_AND_BACK, "crashed"]),
        ([sinks.Row(1, {"val/loss": math.nan}, "val")] * 10, ["finished"]),
    ],
)
def test_the_cause_is_sent_and_not_its_echo(tmp_path, mailbox, records, subjects):
    replay(sinks.Notify(mailbox.url), tmp_path / "run", records)
    assert mailbox.subjects == ["started", *subjects]


def test_the_last_values_lead_with_the_loss_among_a_thousand_keys(tmp_path, mailbox):
    values = {f"accuracy/{n}": 1 for n in range(1000)} | {"memory/peak_mib": 1, "loss": 2}
    values |= {"loss_max": 9, "loss_max_rank": 0, "loss_max_step": 1}
    replay(
        sinks.Notify(mailbox.url),
        tmp_path / "run",
        [sinks.Row(1, values), sinks.Row(0, {"loss": 7})],
    )
    assert mailbox[1].get_content().splitlines()[1:3] == ["loss = 2", "(1,000 more: accuracy/*)"]
