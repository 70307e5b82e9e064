"""Configs as people have them, and the secrets in them."""

import argparse
import dataclasses
import datetime
import functools
import logging
import sys
import types
import typing

import attrs
import ml_collections
import msgspec
import numpy as np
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
    loop.itself, large.samples = loop, list(range(10**4))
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
        "method": f"{__name__}.{Opaque.to_dict.__qualname__}",
        "error": "<KeyError>",
        "partial": {"function": "<class 'dict'>", "args": [], "password": "***"},
        "hidden": "***",
        "url": "https://me:***@example.com/",
        "loop": {"lr": 0.1, "api_key": "***", "itself": "<Ordinary>"},
        "large": "<Ordinary>",
        "frame": "<DataFrame>",
    }


def test_values_whose_text_is_safe_keep_it():
    values = [torch.nn.Linear(1, 2), torch.device("cpu"), torch.optim.SGD, range(3)]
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


HEX = "3f9a1c07be52d48e6a90b7c3d1f2e4a5c6b8d9e0"
RANDOM = "q7ZpX2mLr9TbV4kWc8NdY1sHf6GjA3uE"
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{RANDOM}\n{RANDOM}==\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("secret", "form"),
    [
        (HEX, {"args": ["--use_wandb", "@@"]}),
        (HEX, {"use_wandb": "@@", "wandb_api": "@@"}),
        (HEX, {"setup": "wandb login --relogin @@ && python a.py"}),
        (RANDOM, {"together_key": "@@", "nested": {"key": "@@"}, "secret_for_eval": "@@"}),
        ("0b9c6e1a-52d4-4e6a-90b7-c3d1f2e4a5c6", {"pinecone_key": "@@"}),
        ("hunter2", {"bot_token": "@@", "tls_psk": "@@", "smtp_pw": "@@"}),
        (f"gsk_{RANDOM}", {"note": "use @@ here"}),
        (f"AIza{RANDOM}-_x", {"args": ["--google_key", "@@"], "other": "@@"}),
        (f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{RANDOM}", {"session": "@@"}),
        (PEM, {"certificate": "before\n@@\nafter"}),
        ("id=abc; theme=dark", {"headers": {"Cookie": "@@"}, "curl": "-H 'Cookie: @@' -v"}),
        ("abc", {"a": "curl -s -u me:@@ https://h", "b": ["curl", "--user", "me:@@"]}),
        ("abc", {"a": "docker login -u me -p @@", "b": "-H 'Authorization: Basic @@'"}),
        ("SEC/R+ET", {"data": "s3://ID:@@@bucket/a"}),
        ("p@ss", {"db": "pg://me:@@@db:5432/x"}),
        ("abc", {"params": [["password", "@@"], ["user", "me"]], "auth": "@@"}),
        ("abc", {"yaml": "lr: 1\napi_key: @@\nwandb:\n  project: p\n  key: @@\n"}),
        ("a b, c)", {"yaml": "db:\n  password: @@\n  port: 1"}),
        ("abc", {"json": '{\\"api_key\\": \\"@@\\"}', "azure": "AccountName=a;AccountKey=@@;x=1"}),
        ("123456", {"password": "@@", "args": ["--password", "@@"]}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_credential_is_masked_and_what_is_around_it_stays(secret, form, monkeypatch):
    def filled(text):
        return eval(repr(form).replace("@@", repr(text)[1:-1]))

    for name in form:  # one at a time, so that none is found only by being remembered
        monkeypatch.setattr(secrets, "_known", ())
        assert plain_config({name: filled(secret)[name]}) == {name: filled("***")[name]}


def test_no_hyperparameter_is_lost():
    config = {"n_token": 267735, "secret_size": 100, "password_length": 8, "secret": 0.5}
    config |= {"sos_token": "<s>", "instance_token": "golden retriever", "token": "[CLS]"}
    config |= {
        "prefix_token": "assistant",
        "model": "org/assistant-7b",
        "fim_token": "<extra_id_0>",
    }
    config |= {"commit": HEX, "cache_key": HEX, "revision": HEX, "wandb": {"id": "x7k2m9qp"}}
    config |= {"model_key": "resnet50_a1h_in1k", "arch_key": "Qwen2VLForConditionalGeneration"}
    config |= {"api_key_env": "OPENAI_API_KEY", "ssh_key": "~/.ssh/id_rsa", "hf_token": ""}
    config |= {"secret_encoder": "unet", "password_hash_algorithm": "sha256", "hub_token": None}
    config |= {"columns": ["token", "label"], "pairs": [["token", "pos"]], "author": "me"}
    config |= {"args": ["--n_token", "267735", "--use_auth_token", "True", "--commit", HEX]}
    config |= {"image": "docker://ubuntu:22.04@sha256:ab", "url": "http://host:80/a@b"}
    config |= {"launch": "docker run -u 1000:1000 x n_token=5 sos_token=<s> --secret_size 100"}
    config |= {"watermark": {"secret": {"bits": 48, "encoder": "unet"}}}
    assert plain_config(config) == config


def test_a_weak_password_masks_no_word_elsewhere():
    config = {"password": "postgres", "driver": "postgres", "auth": {"retries": 3, "code": "abc"}}
    expected = config | {"password": "***", "auth": {"retries": 3, "code": "***"}}
    assert plain_config(config) == expected
    assert secrets.mask_text("connecting to postgres") == "connecting to postgres"


def test_messages_are_masked_by_name(tmp_path):
    @dataclasses.dataclass
    class Login:
        user: str = "me"
        password: str = "swordfish's"

    kept = [
        "next token: cat, {'token': 'dog', 'p': 0.5}, token=42, 5000 tokens, key: loss",
        f"at github {HEX}: loading credentials: done; invalid password for me",
    ]
    with quiet(tmp_path) as log:
        log.info("%s", {"api_key": "swordfish", "lr": 0.1})
        log.info(argparse.Namespace(password="swordfish", lr=0.1))
        log.info("%r and %s", Login(), {"wandb": {"key": "swordfish"}})
        log.info("%s, with the key %s", ["--hf_token", "swordfish"], RANDOM)
        log.handler.handle(logging.LogRecord("", 20, "", 0, "secret=%s", ("swordfish",), None))
        for message in kept:
            log.info(message)
    written = (tmp_path / "logs/rank0.log").read_text()
    assert "swordfish" not in written and RANDOM not in written
    masked = ["{'api_key': '***', 'lr': 0.1}", "Namespace(password='***', lr=0.1)", "secret=***"]
    assert [one for one in kept + masked if one not in written] == []


def test_masking_ends_whatever_the_text_is():
    for text in ('password="' + "\\" * 200, "token='" * 2000, "password=[" * 2000, "://a:" * 500):
        assert len(secrets.mask_text(text)) <= 2 * len(text)


def test_arrays_keep_their_numbers_and_functions_their_names():
    holder = Ordinary(**FIELDS)
    holder.activation = torch.nn.functional.silu
    config = {"steps": np.arange(1500), "mean": torch.tensor([[0.5, torch.nan]]), "holder": holder}
    config |= {"scale": torch.tensor(2), "gelu": torch.relu, "schedule": wandbs}
    config |= {"weights": torch.zeros(200, 200), "meta": torch.ones(2, device="meta")}
    assert plain_config(config) == {
        "steps": list(range(1500)),
        "mean": [[0.5, "NaN"]],
        "holder": {"lr": 0.1, "api_key": "***", "activation": "torch.nn.functional.silu"},
        "scale": 2,
        "gelu": "torch.relu",
        "schedule": f"{__name__}.wandbs",
        "weights": "<Tensor of shape (200, 200)>",
        "meta": "<Tensor of shape (2,)>",
    }


def test_data_in_a_config_is_described_and_not_copied():
    config = {"ids": range(10**6), "files": ["a"] * 10**6, "grid": [[0] * 1000] * 1000, "lr": 1}
    config |= {"vocabulary": dict.fromkeys(range(50_000)), "classes": ["c"] * 21_843}
    assert plain_config(config) == config | {
        "ids": "range(0, 1000000)",
        "files": "<list of 1,000,000 items>",
        "grid": "<list of 1,000 items>",
        "vocabulary": "<dict of 50,000 items>",
    }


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
