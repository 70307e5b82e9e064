"""Names as scripts really have them: out of a NumPy array, or members of an enum."""

import enum

import numpy as np
import pytest
import torch

import distlog
from tests.support.logs import quiet
from tests.support.ranks import on_ranks

FORMS = {
    "plain": str,
    "numpy": np.str_,
    "mixed-in enum": lambda text: enum.Enum("Name", {"MEMBER": text}, type=str).MEMBER,
    "StrEnum": lambda text: enum.StrEnum("Name", {"MEMBER": text}).MEMBER,
}


def record(rank, directory, form):
    name, own = FORMS[form], np.float32(rank)
    with quiet(directory, name=name("main")) as log:
        log.derive(name("twice"), lambda row: np.float64(2 * row["loss"]))
        with log.timer(name("forward")):
            log.scalar(name("loss"), own, weight=np.int64(2))
        log.scalar(name("count"), torch.ones(3), op=name("sum"))
        log.scalars({name("a"): float(own), name("b"): 2.0}, op=name("max"))
        log.scalar(name("load"), torch.ones(2), names=[name("x"), name("y")])
        log.distribution(name("lengths"), torch.ones(3))
        log.step(samples=np.int64(3), flops=np.float64(2))
        with log.phase(name("val")):
            log.scalar(name("loss"), own)
            log.text(name("note"), name("hello"), from_ranks=[1])
            log.images(name("x"), torch.ones(3, 8, 8), captions=np.array(["cat"]), from_ranks=[1])


def contents(directory):
    run = distlog.read(directory)
    varies = ("time/", "rate/", "memory/")
    values = {key: any(part in key for part in varies) or run.series(key) for key in run.keys}
    captions = [getattr(event, "captions", ()) for event in run.events]
    return values, sorted(captions), [(row.phase, row.ranks) for row in run.rows], run.alerts


@pytest.mark.ranks
def test_a_subclass_of_str_gives_what_a_plain_string_does(tmp_path):
    for form in FORMS:  # each in new processes, so that no cache holds the plain names
        on_ranks(2, record, tmp_path / form, form)
        assert contents(tmp_path / form) == contents(tmp_path / "plain"), form
    assert distlog.read(tmp_path / "plain").series("val/loss") == {1: 0.5}
