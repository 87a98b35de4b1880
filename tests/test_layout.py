"""The direction of imports, the public names, and where the tests are."""

import ast
import graphlib
import importlib
from pathlib import Path

import pytest

import icljax

PACKAGE = Path(icljax.__file__).parent
TESTS = Path(__file__).parent
# A part imports only from the rows above its own, and from earlier in its row.
ORDER = """
__version__ _core
prompt kernels attention distributions heads
model reference priors
construct analysis intervene plot symbols export _evaluate _codec storage train
flax sklearn experiments
cli __main__
""".split()  # noqa: SIM905
# The subjects of the tests that check the package as a whole.
WHOLE = {"accelerator", "default_flags", "install", "layout", "lowering", "manual", "shapes"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


FILES = {name(path): path for path in PACKAGE.rglob("*.py") if name(path) != "icljax.__init__"}


def test_imports_point_one_way():
    wrong = []
    for module, path in FILES.items():
        own = ORDER.index(module.split(".")[1])
        for target in imports(path):
            root, part, *_ = [*target.split("."), "experiments"]  # the first to take the whole
            if (root == "icljax" and ORDER.index(part) > own) or target.startswith("jax._src"):
                wrong.append((module, target))
    assert not wrong


def test_no_package_imports_anothers_private_modules():
    def private(module, target):
        root, package, *inside = [*target.split("."), ""]
        ours = root == "icljax" and package != module.split(".")[1]
        return ours and any(part.startswith("_") for part in inside)

    files = FILES | {"icljax.__init__": PACKAGE / "__init__.py"}
    assert not [(m, t) for m, path in files.items() for t in imports(path) if private(m, t)]


def test_the_modules_form_no_cycle():
    def modules(path):
        return {m for t in imports(path) for m in (t, t.rpartition(".")[0]) if m in FILES}

    graph = {module: modules(path) for module, path in FILES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


@pytest.mark.parametrize("module", [m for m in FILES if "._" not in m.removesuffix(".__init__")])
def test_a_public_module_lists_and_documents_its_names(module):
    module = importlib.import_module(module.removesuffix(".__init__"))
    assert all(getattr(module, name).__doc__ for name in module.__all__)


def test_the_reference_lists_every_public_module():
    names = {module.removesuffix(".__init__") for module in FILES} | {"icljax"}
    # Users reach the names of these four through the package itself, or through the command.
    names -= {f"icljax.{name}" for name in ("cli", "distributions", "prompt", "storage")}
    public = {n for n in names if "._" not in n and importlib.import_module(n).__all__}
    page = (TESTS.parent / "docs/reference/api.md").read_text("utf-8").splitlines()
    assert {line.removeprefix("::: ") for line in page if line.startswith("::: ")} == public


def test_every_test_belongs_to_a_part_of_the_source():
    """The tests of icljax/PART are in tests/PART/ or tests/test_PART.py."""
    parts = {module.split(".")[1].lstrip("_") for module in FILES}
    paths = (path.relative_to(TESTS).with_suffix("") for path in TESTS.rglob("test_*.py"))
    assert {path.parts[0].removeprefix("test_") for path in paths} - parts == WHOLE
