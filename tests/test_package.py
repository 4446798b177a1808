"""Imports run one way, private APIs stay in their files, and the wheel holds the package."""

import ast
import shutil
import subprocess
import sys
import zipfile

from support import ROOT, run_python

CORE = {"config", "errors", "graph", "interface", "numerics", "ops", "plan", "planner", "targets"}
TENSORFLOW_LEVEL = {"compiling", "float_ops", "keras_internals"}
EMITTERS = {"litert", "onednn", "onnx"}
PRIVATE_PACKAGES = {("keras", "src"), ("tensorflow", "python")}


def sources():
    """Each module's path as it is installed, and its syntax tree."""
    for folder in ("kquant", "layers", "converters"):
        for file in (ROOT / folder).rglob("*.py"):
            parts = file.relative_to(ROOT).with_suffix("").parts
            if parts[:2] not in (("kquant", "layers"), ("kquant", "converters")):  # The links.
                yield parts[folder == "kquant" :], ast.parse(file.read_text())


MODULES = dict(sources())


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Use absolute imports."
            yield from ((*node.module.split("."), alias.name) for alias in node.names)


def may_import(module, name):
    if name[0] != "kquant":
        return module[0] not in CORE or name[0] in {"numpy", *sys.stdlib_module_names}
    if module[0] in CORE | TENSORFLOW_LEVEL:
        return name[1] in CORE
    if module[0] not in ("layers", "converters") or name[1] in CORE | TENSORFLOW_LEVEL:
        return True
    if module[0] == name[1] == "converters":
        return name[2] not in EMITTERS or name[2] == module[1]
    return name[1] == "layers" and (module[0] == "layers" or module[1] == "freeze")


def test_imports_run_one_way():
    edges = [(module, name) for module, tree in MODULES.items() for name in imports(tree)]
    assert {module[0] for module, _ in edges} >= CORE - {"errors"} | {"layers", "converters"}
    assert [edge for edge in edges if not may_import(*edge)] == []


def test_private_apis_stay_in_their_files():
    def is_private(node):
        is_hidden = isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]
        return is_hidden and ast.unparse(node.value) not in ("self", "cls", "super()")

    users = {
        module
        for module, tree in MODULES.items()
        if any(name[:2] in PRIVATE_PACKAGES for name in imports(tree))
        # The bridge reads Keras 2 models, which are no longer changing.
        or (module[0] != "bridge" and any(map(is_private, ast.walk(tree))))
    }
    assert users == {("keras_internals",), ("copying",), ("converters", "onednn", "session")}


def test_importing_kquant_does_not_import_tensorflow():
    assert run_python("import sys, kquant; print('tensorflow' in sys.modules)").strip() == "False"


def test_wheel_holds_every_module_under_kquant(tmp_path):
    for name in ("kquant", "layers", "converters"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == {"kquant/py.typed", *(f"kquant/{'/'.join(module)}.py" for module in MODULES)}
