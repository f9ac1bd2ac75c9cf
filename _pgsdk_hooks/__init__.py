"""The entry points through which torch and vLLM call pgsdk, in every process that imports them.

An error or a delay here would hit programs that never use pgsdk. So this package is apart from
`pgsdk`, and does nothing until a variable asks for it.
"""

import os


def on_torch_import() -> None:
    if _may_be_on("PGSDK_REPLACE_GLOO"):
        from _pgsdk_hooks.torch_private import replace_gloo

        replace_gloo()


def on_vllm_start() -> None:
    if _may_be_on("PGSDK_VLLM"):
        from pgsdk._vllm import install

        install()


def _may_be_on(name: str) -> bool:
    """A value that means neither on nor off is refused later, where raising does no harm."""
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")
