"""The rules of docs/architecture.md on what a module may import and touch."""

import ast
import graphlib

import pytest
from helpers import ROOT

PACKAGE = ROOT / "vecexec"
LEVELS = [
    {"_os"},
    {"_util"},
    {"_code"},
    {"_random"},
    {"errors", "protocols"},
    {"_data", "_workers"},
    {"paths", "rollout"},
    {"_globals"},
    {"_engine"},
    {"_sampling"},
    {"tasks", "states"},
    {"executor", "sampler", "collector", "normalizer", "testing"},
    {"envs", "_internal"},
    {"ports", "adapters"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}
SYSTEM_MODULES = {"ctypes", "faulthandler", "fcntl", "mmap", "select", "signal", "socket"}
SYSTEM_MODULES |= {"subprocess", "multiprocessing"}
PORTABLE = {"PathLike", "SEEK_END", "environ", "fspath", "fsync", "getpid", "path", "urandom"}
PORTABLE |= {"getcwd"}
# The private names of other libraries and of named tuples that we use.
FOREIGN = {"_make", "_replace", "_asdict", "_rand", "_current_frames", "_get_obs"}
FOREIGN |= {"_address", "_getframe", "_get_or_create_tracker_id"}
FOREIGN |= {"_DYNAMIC_CLASS_TRACKER_BY_ID", "_is_owned", "_fields"}

MODULES = {
    file.relative_to(PACKAGE).with_suffix("").as_posix(): ast.parse(file.read_bytes())
    for file in sorted(PACKAGE.rglob("*.py"))
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def attributes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def inherited_methods(tree):
    bases = {ast.unparse(base) for node in ast.walk(tree) for base in getattr(node, "bases", ())}
    classes = (node for module in MODULES.values() for node in module.body)
    parents = [node for node in classes if isinstance(node, ast.ClassDef) and node.name in bases]
    return {
        node.name for each in parents for node in each.body if isinstance(node, ast.FunctionDef)
    }


def on_self(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


@pytest.mark.parametrize("name", MODULES)
def test_imports_point_downwards(name):
    home = name.split("/")[0]
    used = {path[1] for path in imports(MODULES[name]) if path[0] == "vecexec"} - {home}
    upwards = {other for other in used if LEVEL[other] >= LEVEL[home]}
    assert not upwards


@pytest.mark.parametrize("name", [n for n in MODULES if n.startswith(("ports/", "adapters/"))])
def test_ports_and_adapters_use_one_interface(name):
    used = {path[1] for path in imports(MODULES[name]) if path[0] == "vecexec"}
    assert set(filter(is_private, used)) <= {"_internal", "_util"}


def test_no_imports_go_in_a_circle():
    """Those inside functions are left out, as they only put off the cost of an import."""
    needs = {}
    for name, tree in MODULES.items():
        at_the_top = ast.Module(
            [n for n in tree.body if isinstance(n, ast.ImportFrom | ast.If)], []
        )
        paths = [path[1:] for path in imports(at_the_top) if path[0] == "vecexec"]
        needs[name] = {
            "/".join(path[:end]) for path in paths for end in (-1, None)
        } & MODULES.keys()
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(MODULES)


@pytest.mark.parametrize("name", MODULES)
def test_no_module_touches_anothers_privates(name):
    tree = MODULES[name]
    ours = [path[2:] for path in imports(tree) if path[0] == "vecexec"]
    assert not [part for path in ours for part in path if is_private(part)]
    own = {node.attr for node in attributes(tree) if on_self(node) and type(node.ctx) is ast.Store}
    own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    own |= inherited_methods(tree)
    touched = {node.attr for node in attributes(tree) if not on_self(node)}
    assert not set(filter(is_private, touched)) - own - FOREIGN


@pytest.mark.parametrize("name", [name for name in MODULES if not name.startswith("_os/")])
def test_system_calls_are_in_one_package(name):
    tree = MODULES[name]
    allowed = {"ctypes"} if name == "_util/libmujoco" else set()
    assert SYSTEM_MODULES & {path[0] for path in imports(tree)} == allowed
    assert {node.attr for node in attributes(tree) if ast.unparse(node.value) == "os"} <= PORTABLE
