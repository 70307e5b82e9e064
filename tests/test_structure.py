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

LAYERS = (
    "job device probes stats collectives measure loop encoders media run reading sinks aggregate "
    "recording shutdown output transport dispatch logger integrations report cli"
).split()
PINNED = Path(__file__).parent / "fixtures/public_api.txt"
MODULES = [
    m.name for m in pkgutil.walk_packages(distlog.__path__, "distlog.") if "__main__" not in m.name
]


def test_imports_point_down_the_layers():
    package = Path(distlog.__file__).parent
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(LAYERS)
    for path in package.glob("*/**/*.py"):
        allowed = LAYERS[: LAYERS.index(path.relative_to(package).parts[0]) + 1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for top, layer, *_ in (f"{name}.cli".split(".") for name in names):
                assert top != "distlog" or layer in allowed, (path, layer)


def test_no_package_is_much_above_1200_lines():
    packages = [path.parent for path in Path(distlog.__file__).parent.rglob("__init__.py")]
    sizes = {p.name: sum(f.read_text().count("\n") for f in p.glob("*.py")) for p in packages}
    assert {name: lines for name, lines in sizes.items() if lines > 1260} == {}


def test_integrations_use_nothing_private_of_the_logger():
    for path in Path(distlog.__file__).parent.glob("integrations/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("log", "self._log"):
                assert not node.attr.startswith("_"), (path.name, node.attr)


def public_things():
    for module in (distlog, distlog.sinks):
        for name in module.__all__:
            thing, full_name = getattr(module, name), f"{module.__name__}.{name}"
            yield full_name, thing
            for member, value in vars(thing).items() if inspect.isclass(thing) else ():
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
        before, after = list(parameters(line)), list(now[line.partition("(")[0]])
        assert [one for one in after if one in before] == before, line
        for place, one in enumerate(after):
            is_last = all(p not in before or p.kind is p.VAR_KEYWORD for p in after[place:])
            is_optional = one.default is not one.empty and (one.kind is one.KEYWORD_ONLY or is_last)
            assert one in before or is_optional, (line, one)


def test_every_call_says_whether_it_is_local_or_collective():
    for name, thing in public_things():
        if inspect.isfunction(thing) and name.split(".")[1] not in ("sinks", "Run"):
            assert any(word in (thing.__doc__ or "") for word in ("Local", "Collective")), name


@pytest.mark.parametrize(
    "name", [m for m in MODULES if ">>>" in inspect.getsource(importlib.import_module(m))]
)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert (failed, attempted > 0) == (0, True)


def test_importing_loads_no_heavy_package():
    heavy = "tensorboard rich PIL einops imageio wandb av matplotlib apprise torch._dynamo"
    script = f"import sys, distlog; print([m for m in {heavy.split()} if m in sys.modules])"
    assert run([sys.executable, "-c", script]) == "[]\n"
