import re
import sys

import pytest
import torch
import torch.nn.functional as F

import distlog
from distlog.view.demo import torchrun
from tests.support.logs import quiet, written
from tests.support.pictures import pixels
from tests.support.ranks import ROOT, on_ranks, run

pytestmark = pytest.mark.ranks
EXAMPLES = ROOT / "examples"


def validate_digits(rank, directory):
    sys.path.insert(0, str(EXAMPLES))
    import ddp_digits
    import digits

    model, dataset = digits.classifier(), digits.load()[1]
    with quiet(directory) as log:
        reduced = ddp_digits.validate(log, model, dataset, "cpu")
    images, labels = dataset.tensors
    logits = model.eval()(images).double()
    correct = (logits.argmax(1) == labels).sum().item()
    return reduced, F.cross_entropy(logits, labels).item(), correct / len(labels)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_validation_equals_one_process_at_any_world_size(tmp_path, size):
    for reduced, loss, accuracy in on_ranks(size, validate_digits, tmp_path):
        assert reduced == {"val/loss": pytest.approx(loss, rel=1e-7), "val/accuracy": accuracy}
        assert {key: written(tmp_path, key)[0] for key in reduced} == reduced


def test_ddp_digits(tmp_path):
    output = run([*torchrun(2), EXAMPLES / "ddp_digits.py", "--out", tmp_path, "--epochs", "5"])
    assert written(tmp_path, "val/accuracy")[115] > 0.85
    assert output.strip().endswith(f"tensorboard --logdir {tmp_path}")


def test_distributed_eval():
    output = run([*torchrun(3), EXAMPLES / "distributed_eval.py"])
    gathered, alone = map(float, re.findall(r"macro F1.*: +(\S+)", output))
    assert gathered == alone > 0.5


def test_generative_samples(tmp_path):
    run([*torchrun(2), EXAMPLES / "generative_samples.py", "--out", tmp_path, "--steps", "20"])
    found = distlog.read(tmp_path)
    kinds = {getattr(event, "kind", type(event).__name__) for event in found.events}
    assert (kinds, found.alerts) == ({"image", "video", "audio", "Text", "Table", "Histogram"}, [])
    assert len(found.media("val/sounds")[20]) == 4
    assert pixels(found.media("val/errors")[20][0]).shape[1:] == (9 * 66 - 2, 3)
    grid = pixels(found.media("val/samples")[20][0])
    for rank in (0, 1):  # one row of the gathered grid from each
        own = torch.tensor(pixels(found.media(f"val/own_samples/rank{rank}")[20][0]))
        assert (grid[81 * rank :][:64, :64] == own[:64, :64].numpy()).all()


def test_fabric_digits_resumes(tmp_path):
    for epochs in (1, 2):
        run([sys.executable, EXAMPLES / "fabric_digits.py", "--out", tmp_path, "--epochs", epochs])
    found = distlog.read(tmp_path)
    assert [attempt["start_step"] for attempt in found.attempts] == [0, 23]
    assert list(found.series("val/accuracy")) == [23, 46]
    assert {row.ranks for row in found.rows} == {2}
