"""The C++ extension. Importing this module builds it if need be."""

import faulthandler  # noqa: F401  (imported on first use, it could hang a child forked meanwhile)
import importlib.util
import re
from types import ModuleType

from pgsdk._build import MODULE_NAME, built_extension
from pgsdk._common import errors

_BAD_FILE = (
    "Delete that file to have it built again. If its folder is mounted noexec, set PGSDK_CACHE_DIR "
    "to another."
)
_OLD_LIBRARY = (
    "Its compiler is newer than the C++ library that Python loads. Update that libstdc++, or "
    "delete the core's file and set CXX to an older compiler."
)


def _load() -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE_NAME, built_extension())
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        advice = _OLD_LIBRARY if re.search("GLIBCXX_|CXXABI_", str(error)) else _BAD_FILE
        raise errors.Error(f"pgsdk cannot load its core: {error}. {advice}") from None
    spec.loader.exec_module(module)
    return module


_extension = _load()
globals().update({name: value for name, value in vars(_extension).items() if name[0] != "_"})
