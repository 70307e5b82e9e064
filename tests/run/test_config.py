"""Configs as people have them, and the secrets in them."""

import dataclasses
import datetime
import functools
import sys
import types
import typing

import attrs
import ml_collections
import msgspec
import pandas as pd
import pydantic
import pydantic.v1
import pytest
import torch
from mmengine.config import Config as MmConfig
from omegaconf import OmegaConf

import distlog
from distlog import sinks
from distlog.run import secrets
from distlog.run.config import plain_config
from tests.support.logs import quiet
from tests.support.readers import wandb_runs

FIELDS = {"lr": 0.1, "api_key": "hunter2"}


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(secrets, "_known", ())


class Pydantic(pydantic.BaseModel):
    lr: float
    api_key: str


class OldPydantic(pydantic.v1.BaseModel):
    lr: float
    api_key: str


class Struct(msgspec.Struct):
    lr: float
    api_key: str


class Tuple(typing.NamedTuple):
    lr: float
    api_key: str


class Ordinary:
    lr = 0.1

    def __init__(self, lr, api_key):
        self.api_key, self._cache = api_key, "private"

    def __repr__(self):
        return f"Ordinary({self.api_key})"

    @property
    def slow(self):
        raise AssertionError("a property was run")


def wandbs(**fields):
    from wandb.sdk.wandb_config import Config

    config = Config()
    config.update(fields)
    return config


KINDS = {
    "pydantic": Pydantic,
    "pydantic 1": OldPydantic,
    "attrs": attrs.make_class("Attrs", list(FIELDS), slots=True),
    "msgspec": Struct,
    "named tuple": Tuple,
    "ordinary": Ordinary,
    "ml_collections": lambda **fields: ml_collections.ConfigDict(fields),
    "frozen ml_collections": lambda **fields: ml_collections.FrozenConfigDict(fields),
    "mmengine": lambda **fields: MmConfig(fields),
    "wandb": wandbs,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_settings_object_gives_its_fields_masked(kind):
    config, expected = KINDS[kind](**FIELDS), {"lr": 0.1, "api_key": "***"}
    assert plain_config(config) == expected
    assert plain_config({"inner": [config]}) == {"inner": [expected]}


def test_a_class_or_a_module_as_the_config():
    module = types.ModuleType("settings")
    vars(module).update(FIELDS, sys=sys, helper=wandbs)
    for config in (module, type("CFG", (), FIELDS)):
        assert plain_config(config) == {"lr": 0.1, "api_key": "***"}
    for config in ("a.yaml", [1], object(), torch.nn.ReLU()):
        with pytest.raises(TypeError, match="pass a mapping"):
            plain_config(config)


def test_no_secret_gets_out_through_a_repr():
    class Opaque:
        __slots__ = ()

        def __repr__(self):
            return "Opaque(abc123)"

        __str__ = to_dict = __repr__

    loop, large = Ordinary(**FIELDS), Ordinary(**FIELDS)
    loop.itself, large.samples = loop, list(range(10**5))
    config = {
        "opaque": Opaque(),
        "method": Opaque().to_dict,
        "error": KeyError("abc123"),
        "partial": functools.partial(dict, password="abc"),
        "hidden": pydantic.SecretStr("abc123"),
        "url": pydantic.AnyUrl("https://me:abc@example.com/"),
        "loop": loop,
        "large": large,
        "frame": pd.DataFrame({"a": [1]}),
    }
    assert plain_config(config) == {
        "opaque": "<Opaque>",
        "method": "<__repr__>",
        "error": "<KeyError>",
        "partial": {"function": "<class 'dict'>", "args": [], "password": "***"},
        "hidden": "***",
        "url": "https://me:***@example.com/",
        "loop": {"lr": 0.1, "api_key": "***", "itself": "<Ordinary>"},
        "large": "<Ordinary>",
        "frame": "<DataFrame>",
    }


def test_values_whose_text_is_safe_keep_it():
    values = [torch.nn.Linear(1, 2), torch.ones(1), torch.device("cpu"), torch.optim.SGD, range(3)]
    values += [datetime.date(2020, 1, 2), "a token: the secret of key=value", "ssh://git@host/repo"]
    assert plain_config({"values": values}) == {"values": list(map(str, values))}


@dataclasses.dataclass
class Schema:
    lr: float = 0.1
    peak: float = "${lr}"
    data: str = "???"


def test_omegaconf_is_resolved_as_far_as_it_can_be(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "abc")
    out = "${hydra:runtime.cwd}"
    config = {"lr": 0.1, "peak": "${lr}", "out": out, "deep": {"all": ["${peak}", out, "???"]}}
    config |= {"password": "1", "dsn": "db/${password}/x", "header": "t ${oc.env:SOME_TOKEN}"}
    assert plain_config(OmegaConf.create(config)) == {
        "lr": 0.1,
        "peak": 0.1,
        "out": out,
        "deep": {"all": [0.1, out, "???"]},
        "password": "***",
        "dsn": "db/***/x",
        "header": "t ***",
    }
    assert plain_config(OmegaConf.structured(Schema)) == {"lr": 0.1, "peak": 0.1, "data": "???"}


@pytest.mark.parametrize(
    "form",
    [
        {"wandb": {"key": "@@"}},
        {"openai": [{"key": "@@"}]},
        {"api_keys": "@@", "openai_key": "@@", "api_key_prod": "@@", "PGPASSWORD": "@@"},
        {"db": {"pass": "@@"}, "hf_tokens": "@@", "env": [{"name": "HF_TOKEN", "value": "@@"}]},
        {"args": ["--hf_token", "@@", "--lr", 1, "--api-keys", "@@", "@@", "--x", "db.pwd=@@"]},
        {"a": "https://@@@host/repo", "b": "git+https://@@:@host", "c": "https://h/f?sig=@@&v=1"},
        {"command": "HF_TOKEN=@@ python a.py --api-key @@ --max_tokens 5 --use_auth --fast"},
        {"dsn": "host=db password='@@' port=1", "json": '{"api_key": "@@", "n": 1}'},
        {"hydra": "+db={user:me,password:@@}", "hook": "https://hooks.slack.com/services/@@"},
    ],
    ids=repr,
)
def test_secrets_are_found_by_their_place_however_short(form):
    def filled(secret):
        return eval(repr(form).replace("@@", secret))

    assert plain_config(filled("abc")) == filled("***")


def test_settings_that_only_sound_like_secrets_stay():
    config = {"image_key": "jpg", "max_tokens": 5, "data": {"key": "image", "keys": ["a"]}}
    config |= {"wandb": {"project": "p"}, "use_auth_token": True, "forward_pass": 2, "key_dim": 8}
    config |= {"args": ["--max_tokens", "5"], "page": "https://example.com/@me?a=b@c"}
    assert plain_config(config) == config


def test_a_secret_is_masked_wherever_else_it_appears(tmp_path, monkeypatch):
    in_config, in_command, in_variable, shaped = "hunter2", "hunter3", "hunter4", "hf_" + "a" * 34
    everything = f"{in_config} {in_command}/{in_variable} {shaped} https://hunter5@host/repo"
    monkeypatch.setenv("MY_API_KEY", in_variable)
    monkeypatch.setattr(sys, "argv", ["a.py", "--x", everything, "--hf_token", in_command])
    config = {"note": everything, "wandb": {"key": in_config}}
    every_sink = ["tensorboard", sinks.Wandb(config={"more": everything})]
    with quiet(tmp_path, config=config, sinks=every_sink, timeout=120) as log:
        log.error(everything)
    masked = "*** ***/*** *** https://***@host/repo"
    assert wandb_runs(tmp_path)[0].config["more"] == masked
    run = distlog.read(tmp_path)
    assert run.config["note"] == run.attempts[0]["command"][2] == masked
    assert any(masked in path.read_text() for path in tmp_path.glob("logs/*"))
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert b"hunter" not in path.read_bytes() and shaped.encode() not in path.read_bytes(), path
