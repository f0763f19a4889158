"""Loading the user's app from `module:app`."""

import importlib
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from delta_agents import ConfigurationError, Delta, SyncDelta


def load_app(target: str, **changes: Any) -> Delta:
    """A new engine like the one that `module:app` names, with the changes that are not None."""
    source, colon, name = target.rpartition(":")
    if not colon:
        source, name = target, "app"
    namespace = vars(_import_source(source))
    app = namespace.get(name)
    changes = {option: value for option, value in changes.items() if value is not None}
    if isinstance(app, Delta):
        return app.replace(**changes)
    if isinstance(app, SyncDelta):
        return app.replace_with_async(**changes)
    engines = [
        f"{source}:{n}" for n, value in namespace.items() if isinstance(value, Delta | SyncDelta)
    ]
    cause = (
        f"{target} is a {type(app).__name__}" if name in namespace else f"{source} has no {name!r}"
    )
    remedy = f"try {' or '.join(engines)}" if engines else "define app = Delta(agents=[...]) in it"
    raise ConfigurationError(f"{cause}, and a Delta is needed; {remedy}")


def _import_source(source: str) -> Any:
    module, search_paths = source, [os.getcwd()]
    if source.endswith(".py"):
        module = Path(source).stem
        if not Path(source).is_file():
            raise ConfigurationError(f"there is no file {source!r} in {os.getcwd()}")
        search_paths.insert(0, str(Path(source).parent.resolve()))
    if not all(module.split(".")):
        raise ConfigurationError("name the app as module:variable, such as app:app")
    sys.path[:0] = search_paths
    try:
        with redirect_stdout(sys.stderr):  # Stdout is for the command's result.
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The app's own import failed, and its author needs the traceback.
        raise ConfigurationError(
            f"there is no module {module!r} in {os.getcwd()} or on Python's path; run this in the "
            "app's folder, and name it as module:variable"
        ) from None
