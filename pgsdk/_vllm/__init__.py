"""The plug-in that `PGSDK_VLLM` turns on. vLLM loads it in each of its processes.

It is a general plug-in, and not a platform. So it keeps whichever platform vLLM has chosen, such as
the one for AMD's CPUs, and works where `VLLM_TARGET_DEVICE` makes vLLM skip other platforms.
"""

from vllm import envs
from vllm.platforms import current_platform

from _pgsdk_hooks.torch_private import replace_gloo
from pgsdk._settings import checked_switch

_COMMUNICATOR = "pgsdk._vllm.communicator.PgsdkCommunicator"


def install() -> None:
    """Replaces vLLM's Gloo groups, and on the CPU also its shared-memory collectives."""
    checked_switch("PGSDK_VLLM", default=False)
    replace_gloo()
    if current_platform.is_cpu():
        current_platform.get_device_communicator_cls = lambda: _COMMUNICATOR
        # A compiled model holds its collectives, and vLLM keys its cache of them on this table.
        envs.environment_variables["PGSDK_VLLM"] = lambda: True
