"""Hashes of custom code, which a resume must match. Computing one imports nothing."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType

from ray_dialog.config import Settings
from ray_dialog.config.schema import CUSTOM_REWARD_KEYS
from ray_dialog.errors import UserError
from ray_dialog.plugins import is_installed

CODE_KEY_PREFIX = "code of "
"""Starts the input hash keys of custom code. An import path follows."""

_DEFINITION_NODES = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
_loaded_sources: dict[str, tuple[ModuleSpec | None, str]] = {}
"""The spec and source of each imported module when it was first hashed. A reload renews a spec."""


def compute_code_hashes(settings: Settings, has_rl_phase: bool = True) -> dict[str, str]:
    """Return the input hashes of the custom algorithm, environment and rewards, once imported.

    Raises UserError if a module's file differs from the code that this process has loaded.
    """
    algorithm, hashes = settings.algorithm, {}
    reward_paths = [getattr(algorithm, key) for key in CUSTOM_REWARD_KEYS] if has_rl_phase else []
    for import_path in (algorithm.name, settings.environment.name, *reward_paths):
        if import_path and ":" in import_path:
            module_name, _, name = import_path.partition(":")
            sources = read_sources(module_name)
            _check_loaded_sources(sources)
            # `__main__` may have no file, and a script also holds settings that may change.
            value = None if sources else getattr(sys.modules.get(module_name), name, None)
            parts = [*sorted(sources.items()), *_describe_value(value, module_name, set())]
            hashes[CODE_KEY_PREFIX + import_path] = hashlib.sha256(repr(parts).encode()).hexdigest()
    return hashes


def find_module_paths(module_name: str) -> list[str]:
    """Return the file or directories from which the top-level part of `module_name` is imported."""
    name = module_name.partition(".")[0]
    with suppress(ValueError):  # a loaded module without a spec
        if spec := find_spec(name) or PathFinder.find_spec(name, [str(Path.cwd())]):
            return list(spec.submodule_search_locations or filter(None, [spec.origin]))
    return []


def read_sources(module_name: str, include_installed: bool = True) -> dict[str, str]:
    """Return, by name, the source of a module and of the user's modules that it imports.

    Those are the modules that are not installed and, with `include_installed`, those of its own
    package. The source is normalized: it has no comments, docstrings or formatting.
    """
    sources: dict[str, str] = {}
    pending_names = [module_name]
    own_package = module_name.partition(".")[0] if include_installed else ""
    while pending_names:
        name = pending_names.pop()
        path = None if name in sources else _find_source_file(name, own_package)
        if path is None:
            continue
        try:
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError) as error:
            raise UserError(f"Can't read the module {name}: {error}") from None
        for node in ast.walk(tree):
            if isinstance(node, _DEFINITION_NODES) and ast.get_docstring(node) is not None:
                del node.body[0]
        sources[name] = ast.unparse(tree)
        parent_name = name.rpartition(".")[0]
        package = name if path.name == "__init__.py" else parent_name
        pending_names += filter(None, [parent_name, *_iter_imported_names(tree, package)])
    return sources


def _find_source_file(module_name: str, own_package: str) -> Path | None:
    package, *parts = module_name.split(".")
    if package in ("", "ray_dialog", "__main__") or package in sys.stdlib_module_names:
        return None
    for root in map(Path, find_module_paths(package)):
        path = root.joinpath(*parts)
        for candidate in (path / "__init__.py", path.with_suffix(".py")):
            is_own = package == own_package or not is_installed(candidate)
            if is_own and candidate.is_file():
                return candidate
    return None


def _iter_imported_names(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield every name that may be an imported module, including those imported in functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _check_loaded_sources(sources: dict[str, str]) -> None:
    for name in sources.keys() & sys.modules.keys():
        spec = sys.modules[name].__spec__
        if name not in _loaded_sources or _loaded_sources[name][0] is not spec:
            _loaded_sources[name] = spec, sources[name]
        elif _loaded_sources[name][1] != sources[name]:
            raise UserError(
                f"The code of {name} changed after this process imported it. Reload the module "
                "with importlib.reload, or restart the process."
            )


def _describe_value(value: object, module_name: str, seen_ids: set[int]) -> Iterator[object]:
    """Yield the bytecode and constants that `value` reaches, for a module without source."""
    children: Iterable[object] = ()
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, tuple | list | dict):
        children = value.items() if isinstance(value, dict) else value
    elif isinstance(value, CodeType):
        children = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, partial):
        children = value.func, value.args, value.keywords
    elif id(value) not in seen_ids:
        seen_ids.add(id(value))
        children = _get_members(value, module_name)
    for child in children:
        yield from _describe_value(child, module_name, seen_ids)


def _get_members(value: object, module_name: str) -> list[object]:
    """Return what defines a function, class or instance of the module `module_name`."""
    for wrapped_name in ("__wrapped__", "fget"):  # decorated functions, and properties
        if wrapped := getattr(value, wrapped_name, None):
            return [wrapped]
    defining_module = getattr(value, "__module__", None) or getattr(value, "__name__", "")
    if defining_module != module_name:
        return [*sorted(read_sources(str(defining_module), include_installed=False).items())]
    if isinstance(value, FunctionType):
        global_values = map(value.__globals__.get, _iter_referenced_names(value.__code__))
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *global_values, *cells]
    members = dict(getattr(value, "__dict__", {}))
    members.pop("__firstlineno__", None)
    members.pop("__slotnames__", None)  # pickling an instance adds it
    return [value.__bases__ if isinstance(value, type) else type(value), members]


def _iter_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_referenced_names(constant)
