"""The manual's code runs, and its links lead somewhere."""

import argparse
import itertools
import math
import re
import shlex
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import distlog
from distlog.cli.main import parser
from tests.support.ranks import ROOT, Job

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [
        (p.name, code) for p in PAGES for code in re.findall(pattern, p.read_text(), re.M | re.S)
    ]


def what_a_script_would_have():
    dataset = TensorDataset(torch.rand(15, 3, 8, 8), torch.arange(15) % 10)
    loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset, shuffle=False))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(192, 10)))
    x, y = next(iter(loader))
    modules = {module.__name__: module for module in (distlog, itertools, math, torch)}
    data = {"loader": loader, "val_loader": loader, "x": x, "y": y, "best": math.inf}
    training = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    return modules | data | training | {"F": nn.functional, "args": argparse.Namespace(lr=0.1)}


def run_every_block(rank):
    for number, (page, code) in enumerate(blocks("python")):
        with distlog.Logger(f"around/{number}", every=2, name="around", timeout=100) as log:
            exec(compile(code, page, "exec"), what_a_script_would_have() | {"log": log})
        dist.barrier()
    runs = [distlog.read(path.parent) for path in Path().glob("*/*/run.json")]
    return [alert for run in runs for alert in run.alerts], len(runs)


@pytest.mark.ranks
def test_python_blocks_run_on_two_ranks():
    with Job(2, run_every_block) as job:
        alerts, runs = job.results()[0]
    assert (alerts, runs > len(blocks("python")) > 10) == ([], True)


def test_commands_parse():
    lines = [line for _, code in blocks("sh") for line in code.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("distlog ")]
    assert {parser().parse_args(words).command for words in commands} == {"demo", "show", "export"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_public_name_is_in_the_manual():
    text = " ".join(page.read_text() for page in PAGES)
    names = {*distlog.__all__, *distlog.sinks.__all__, *vars(distlog.Logger)}
    assert [name for name in names if name[0] != "_" and name not in text] == []
