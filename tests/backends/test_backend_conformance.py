import pytest
import torch
import torch.distributed as dist
from support.toy_backends import Rendezvous

import pgsdk
from pgsdk._backends.torch_private import make_gloo
from pgsdk.testing import BackendConformance

GPUS = torch.cuda.device_count()


class TestNative(BackendConformance):
    backend = "native"


class TestGloo(BackendConformance):
    backend = "gloo"


class TestComposedFromBlockingSends(BackendConformance):
    backend = Rendezvous
    sizes = (1, 2, 5)
    large = 1000


class TestAProcessGroupOfC10d(BackendConformance):
    sizes = (2,)

    @staticmethod
    def backend(context):
        place = context.store, context.rank, context.size
        group, gloo = dist.ProcessGroup(*place), dist.ProcessGroup.BackendType.GLOO
        backend = make_gloo(*place, context.store.timeout, context.host)
        group._register_backend(torch.device("cpu"), gloo, backend)
        group._set_default_backend(gloo)
        return group


@pytest.mark.skipif(GPUS < 1, reason="needs a CUDA GPU")
class TestCudaOnNative(BackendConformance):
    backend, device = "native", "cuda"


@pytest.mark.skipif(GPUS < 1, reason="needs a CUDA GPU")
class TestNccl(BackendConformance):
    backend, device = "nccl", "cuda"
    sizes = (1, 2) if GPUS > 1 else (1,)

    def device_of(self, rank):
        return torch.device("cuda", rank % GPUS)

    @pytest.mark.skipif(GPUS < 2, reason="needs two CUDA GPUs")
    def test_sends_are_matched_by_peer_and_tag(self):
        super().test_sends_are_matched_by_peer_and_tag()

    @pytest.mark.skipif(GPUS < 2, reason="needs two CUDA GPUs")
    def test_a_mismatch_is_an_error_and_writes_nothing(self):
        super().test_a_mismatch_is_an_error_and_writes_nothing()

    @pytest.mark.skipif(GPUS < 3, reason="needs three CUDA GPUs")
    def test_it_goes_on_after_abort_shrink_and_reconfigure_and_leaves_no_keys(self):
        super().test_it_goes_on_after_abort_shrink_and_reconfigure_and_leaves_no_keys()


def test_the_suite_finds_a_wrong_sum():
    class Forgetful(pgsdk.Backend):
        def allreduce(self, tensor, op):
            pass

    suite = BackendConformance()
    suite.backend = Forgetful
    with pytest.raises(pgsdk.testing.RankError, match="got tensor"):
        suite.test_allreduce_with_every_op_and_dtype()
