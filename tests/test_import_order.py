"""Data flows down the packages once: each imports only from the rows above its own."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import graphc

ROWS = [
    ["weak"],
    ["system"],
    ["errors"],
    ["locks"],
    ["interrupts"],
    ["symbolic"],
    ["ir"],
    ["tensors"],
    ["passes"],
    ["control"],
    ["autodiff"],
    ["debug", "fft", "linalg"],
    ["schedule"],
    ["codegen"],
    ["backends"],
    ["weights"],
    ["runtime"],
    ["report"],
    ["program"],
    ["transforms"],
    ["array_api"],
    ["nn"],
    ["llm", "optim"],
    ["training"],
    ["importing"],
    ["onnx", "pytorch"],
    ["testing"],
    ["checkpoint", "data", "distributed", "random"],
    ["__init__"],
    ["cli"],
    ["__main__"],
]
ROW_OF = {name: row for row, names in enumerate(ROWS) for name in names}
# What an op's rules are handed. Its record may name these types in annotations, and never loads them.
HANDED_TO_RULES = {
    "graphc.tensors.core.Tensor",
    "graphc.autodiff.reverse.Toolkit",
    "graphc.codegen.builder.Builder",
    "graphc.codegen.loop_ir.Value",
}
ROOT = Path(graphc.__file__).parent


def package_of(name):
    """A name that is no package is one of graphc's own exports."""
    return name if name in ROW_OF else "__init__"


def imported_names(statement):
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        assert not statement.level, "imports are absolute"
        return [f"{statement.module}.{alias.name}" for alias in statement.names]
    return []


def is_only_for_annotations(statement, module):
    branches = (block for block in module.body if isinstance(block, ast.If))
    return any(ast.unparse(block.test) == "TYPE_CHECKING" and statement in block.body for block in branches)


def test_every_package_has_a_row():
    assert {path.relative_to(ROOT).with_suffix("").parts[0] for path in ROOT.rglob("*.py")} <= ROW_OF.keys()


def test_no_package_imports_from_its_own_row_or_a_later_one_even_inside_a_function():
    against_the_order = set()
    for path in ROOT.rglob("*.py"):
        module = path.relative_to(ROOT).with_suffix("").parts
        tree = ast.parse(path.read_bytes())
        for statement in ast.walk(tree):
            for name in imported_names(statement):
                if name in HANDED_TO_RULES and is_only_for_annotations(statement, tree):
                    continue
                top, second, *_ = *name.split("."), "__init__"
                package = package_of(second)
                if top == "graphc" and package != module[0] and ROW_OF[package] >= ROW_OF[module[0]]:
                    against_the_order.add((".".join(module), name))
    assert against_the_order == set()


def test_only_the_system_package_calls_the_operating_systems_own_functions():
    special = re.compile(
        r"\bos\.(register_at_fork|sched_\w+|gete?uid|chown|fsync|name|O_NOFOLLOW)\b"
        r"|\bsys\.platform|\bmmap\.(MAP|MADV|PROT)_|CDLL\(None\)|\bdir_fd\b|[\"/](proc|sys/fs)/"
    )
    users = {path.relative_to(ROOT) for path in ROOT.rglob("*.py") if special.search(path.read_text("utf-8"))}
    assert {path.parts[0] for path in users} == {"system"}, users


def test_heavy_imports_wait_until_they_are_used():
    script = "import sys, graphc; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"llvmlite", "pyopencl", "networkx", "rich", "torch", "onnx", "onnxruntime"} & set(loaded)
