"""The layers, the public names, and what importing costs."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import sys
from pathlib import Path

import pytest

import distlog
from tests.support.ranks import run

MAY_IMPORT = {
    "job": "",
    "primitives": "job",
    "media": "job",
    "run": "job",
    "sinks": "run job",
    "logger": "sinks run media primitives job",
    "view": "sinks run job",
}
PINNED = Path(__file__).parent / "fixtures/public_api.txt"
MODULES = [
    m.name for m in pkgutil.walk_packages(distlog.__path__, "distlog.") if "__main__" not in m.name
]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_each_room_imports_only_the_rooms_that_it_may():
    package = Path(distlog.__file__).parent
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(MAY_IMPORT)
    for room, allowed in MAY_IMPORT.items():
        for path in package.glob(f"{room}/**/*.py"):
            ours = [name for name in imported_modules(path) if name.startswith("distlog.")]
            rooms = {name.split(".")[1] for name in ours}
            assert rooms <= {room, *allowed.split()}, path


def own_members(kind):
    """Also those that it has from a base class of ours."""
    ours = (base for base in reversed(kind.__mro__) if base.__module__.startswith("distlog"))
    return {name: value for base in ours for name, value in vars(base).items()}.items()


def public_things():
    for module in (distlog, distlog.sinks):
        for name in module.__all__:
            thing, full_name = getattr(module, name), f"{module.__name__}.{name}"
            yield full_name, thing
            for member, value in own_members(thing) if inspect.isclass(thing) else ():
                if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)):
                    yield f"{full_name}.{member}", value


def describe_public_api():
    for name, thing in public_things():
        if not (inspect.isfunction(thing) or inspect.isclass(thing)) or name.endswith(
            ("MismatchError", ".Sink")
        ):
            yield name
            continue
        parameters = inspect.signature(thing).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        yield name + str(bare).replace(repr(distlog.sinks.Progress), "Progress")


def test_public_names_and_signatures_are_pinned():
    """Programs written against a release keep working, so lines here may be added, not changed."""
    assert sorted(describe_public_api()) == PINNED.read_text().splitlines()


def test_every_call_that_the_release_allowed_is_still_allowed():
    def parameters(line):
        signature = line.partition("(")[2].replace("=Progress", "=None")
        return inspect.signature(eval(f"lambda {signature[:-1]}: None")).parameters.values()

    now = {line.partition("(")[0]: parameters(line) for line in describe_public_api()}
    for line in (PINNED.parent / "release-0.1.0/public_api.txt").read_text().splitlines():
        if line.startswith("distlog.save_"):  # these now save every sample
            line = line.replace("limit=16", "limit=None")
        before, after = list(parameters(line)), list(now[line.partition("(")[0]])
        assert [one for one in after if one in before] == before, line
        for place, one in enumerate(after):
            is_last = all(p not in before or p.kind is p.VAR_KEYWORD for p in after[place:])
            is_optional = one.default is not one.empty and (one.kind is one.KEYWORD_ONLY or is_last)
            assert one in before or is_optional, (line, one)


@pytest.mark.parametrize(
    "name", [m for m in MODULES if ">>>" in inspect.getsource(importlib.import_module(m))]
)
def test_docstring_examples(name, monkeypatch):
    module = importlib.import_module(name)
    # doctest would pass over public names, whose `__module__` is their package.
    defined = [getattr(node, "name", "") for node in ast.parse(inspect.getsource(module)).body]
    monkeypatch.setattr(module, "__test__", {n: getattr(module, n) for n in defined if n}, False)
    failed, attempted = doctest.testmod(module)
    assert (failed, attempted > 0) == (0, True)


def test_importing_loads_no_heavy_package():
    heavy = "tensorboard rich PIL einops imageio wandb av matplotlib apprise torch._dynamo"
    script = f"import sys, distlog; print([m for m in {heavy.split()} if m in sys.modules])"
    assert run([sys.executable, "-c", script]) == "[]\n"


def test_no_two_classes_have_one_name():
    trees = [ast.parse(path.read_text()) for path in Path(distlog.__file__).parent.rglob("*.py")]
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name in set(names) if names.count(name) > 1] == []
