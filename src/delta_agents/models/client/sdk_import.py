"""Import of a vendor's SDK without the modules that the adapters do not use.

Those are its thousands of generated classes, its helpers for them, and the connection pools of
httpcore, which is imported only for its TLS context. They are most of the time that an SDK takes to
import. The modules that re-export or call them run as if written with `lazy import`, so a program
that uses the SDK itself gets each name on first use.
"""

import re
import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal

type Sdk = Literal["openai", "anthropic"]


_DEFERRED_MODULES = re.compile(
    r"(openai|anthropic)\.(types|resources)(\..*)?"
    r"|openai\.lib(\._tools|\._parsing)?"
    r"|httpcore2\.(_api|_async|_sync|_backends\..*)"
)
_HTTP_LIBRARIES = ("aiohttp", "httpcore2")
_OTHER_IMPORTERS = ("openai", "httpcore2")
"""Packages that are needed, but that re-export deferred modules."""


def import_sdk(sdk: Sdk) -> ModuleType:
    """Import `sdk` and the libraries that its HTTP client imports when it is constructed."""
    if not is_sdk_imported(sdk):
        finder = _LazyImportFinder()
        # The list is replaced, not mutated, because another thread may be iterating over it.
        sys.meta_path = [finder, *sys.meta_path]
        try:
            for name in (sdk, *_HTTP_LIBRARIES):
                import_module(name)
        finally:
            sys.meta_path = [other for other in sys.meta_path if other is not finder]
    return import_module(sdk)  # Waits if another thread is still importing it.


def is_sdk_imported(sdk: Sdk) -> bool:
    return all(name in sys.modules for name in (sdk, *_HTTP_LIBRARIES))


class _DeferredModules:
    """A value for `__lazy_modules__`."""

    def __contains__(self, name: str) -> bool:
        return _DEFERRED_MODULES.fullmatch(name) is not None


class _LazyImportFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_candidate = name in _OTHER_IMPORTERS or name in _DeferredModules()
        spec = PathFinder.find_spec(name, path) if is_candidate else None
        if not (spec and type(spec.loader) is SourceFileLoader):
            return None
        # A module that defines types stays eager, since pydantic reads its namespace directly.
        if spec.loader.is_package(name) or ".resources." in name:
            spec.loader = _LazyImportLoader(name, spec.loader.path)
        return spec


class _LazyImportLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        namespace = vars(module)
        namespace["__lazy_modules__"] = _DeferredModules()
        if self.is_package(self.name):
            namespace["__getattr__"] = partial(_import_submodule, self.name)
        super().exec_module(module)


def _import_submodule(package: str, name: str) -> ModuleType:
    """An eager import binds submodules as a side effect, and programs rely on that."""
    if not name.isidentifier() or name.startswith("_") or not find_spec(f"{package}.{name}"):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return import_module(f"{package}.{name}")
