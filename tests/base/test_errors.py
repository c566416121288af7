import ast
import pkgutil
from importlib import import_module
from pathlib import Path

import aac_datasets
from aac_datasets import AacDatasetsError


def list_subclasses(base):
    return [
        subclass for child in base.__subclasses__() for subclass in (child, *list_subclasses(child))
    ]


def test_errors_derive_from_value_error_or_runtime_error():
    for module in pkgutil.walk_packages(aac_datasets.__path__, "aac_datasets."):
        source = Path(module.module_finder.find_spec(module.name).origin).read_text("utf-8")
        classes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)]
        if any("Error" in ast.unparse(base) for node in classes for base in node.bases):
            import_module(module.name)
    subclasses = list_subclasses(AacDatasetsError)
    assert "DivergedError" in [subclass.__name__ for subclass in subclasses]
    assert [
        subclass for subclass in subclasses if not issubclass(subclass, ValueError | RuntimeError)
    ] == []


def test_base_error_is_never_instantiated():
    calls = [
        f"{path.name}:{node.lineno}"
        for path in Path(aac_datasets.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("AacDatasetsError")
    ]
    assert calls == []
