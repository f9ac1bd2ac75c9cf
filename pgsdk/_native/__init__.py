"""The C++ extension. Importing this module builds it if need be."""

import faulthandler  # noqa: F401  (imported on first use, it could hang a child forked meanwhile)
import importlib.util
from types import ModuleType

from pgsdk._build import MODULE_NAME, built_extension
from pgsdk._common import errors


def _load() -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE_NAME, built_extension())
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise errors.Error(
            f"pgsdk cannot load its core: {error}. Delete that file to have it built again. If its "
            "folder is mounted noexec, set PGSDK_CACHE_DIR to another."
        ) from None
    spec.loader.exec_module(module)
    return module


_extension = _load()
globals().update({name: value for name, value in vars(_extension).items() if name[0] != "_"})
