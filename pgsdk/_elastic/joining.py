"""How a worker starts a job, or joins one: the newcomer's side of what `admission` describes."""

import contextlib
import time
import zlib
from dataclasses import replace

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import (
    AbortedError,
    DeadlineError,
    PeerError,
    PrefixInUseError,
    UsageError,
)
from pgsdk._common.fields import Fields
from pgsdk._common.limits import shortage
from pgsdk._elastic.admission import (
    FAILED_ADMISSION,
    IDLE_SECONDS,
    AdmissionClient,
    exchange_members,
    form_second_group,
)
from pgsdk._elastic.record import JobRecord
from pgsdk._elastic.record_keeper import log
from pgsdk._elastic.registry import Finish
from pgsdk._elastic.worker import Worker
from pgsdk._native import MAX_RANKS
from pgsdk._rendezvous import own_addresses
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import RUNNING, Member

# The version of what workers tell each other. A job refuses newcomers that have another.
_VERSION = 4


def join(worker: Worker, deadline: Deadline, stop: int | None) -> None:
    """Makes `worker` a member of the live job, or else of a new one. It returns with
    `worker.members` empty if the worker wants to leave, or the run has finished up to `stop`."""
    if worker.wants_to_leave:
        return
    worker.deciding, worker.finished_at = True, None
    sizes, registry, kind = worker.sizes, worker.registry, _kind_of_job(worker)
    addresses = own_addresses(worker.store, worker.settings, deadline)
    while not (worker.members or worker.wants_to_leave):
        if deadline.expired():
            raise DeadlineError(
                f"the job did not take this worker in within {deadline.seconds:g} s. It may "
                f"have its max_size of {sizes[-1]}, or its workers cannot be reached."
                f"{worker.admission_error}"
            )
        # Each try has a new endpoint, so that an earlier try in the job's record looks dead.
        worker.leave()
        worker.endpoint = endpoint = Endpoint(None, sizes[-1], kind, addresses, True)
        held, job = registry.await_job(endpoint, deadline)
        if job is not None:
            record, leader = job
            if worker.job_nonce not in (None, record.nonce):
                raise PrefixInUseError(
                    f"another job has the prefix now, with {leader}. This worker keeps its "
                    f"state of step {worker.state.step}. To give that up and join the other "
                    "job, make a new Elastic."
                )
            worker.job_has_run |= record.state == RUNNING
            _request_admission(worker, record, leader, deadline)
        elif (finish := registry.read_finish(deadline)) and _is_over(worker, finish, stop):
            log.info("The run finished at step %d, so this worker has nothing to do.", finish.step)
            worker.finished_at = finish.step
            break
        elif worker.job_has_run:
            raise PeerError(
                "the job ended, or all workers with its state died, before this one could "
                "join. To start it again, make a new Elastic."
            )
        elif started := registry.start_job(held, endpoint.member, 1 in sizes, deadline):
            worker.keeper = registry.keeper(endpoint, started)
            worker.members = [endpoint.member]
    if not worker.members:
        worker.leave()
    worker.deciding, worker.admission_error = False, ""


def _kind_of_job(worker: Worker) -> str:
    """What all workers must agree on. It is compared as the `backend` of their `Member`."""
    words = [f"min_size={worker.sizes.start}", f"max_size={worker.sizes[-1]}"]
    if worker.state.is_sharded:
        words.append(f"copies={worker.state.copies}")
    if (name := worker.registry.name) is not None:
        words.append(f"name #{zlib.crc32(ascii(name).encode()):08x}")
    backend = worker.settings.backend_in_words[:115]
    return f"Elastic/{_VERSION}({', '.join(words)}, backend: {backend})"


def _is_over(worker: Worker, finish: Finish, stop: int | None) -> bool:
    """A run that has finished may be taken further, but only from the step where it ended."""
    if finish.early or stop is None or stop <= finish.step:
        return True
    if worker.state.step < finish.step:
        raise UsageError(
            f"the run {worker.registry.name!r} finished at step {finish.step}, and this worker "
            f"would train it again from step {worker.state.step}. To take it further, load its "
            f"checkpoint and pass step={finish.step}. To start over, give it another name."
        )
    return False


def _request_admission(
    worker: Worker, record: JobRecord, leader: Member, deadline: Deadline
) -> None:
    """If it fails in a way that is worth another try, it returns with `worker.members` empty."""
    endpoint, registry, settings = worker.endpoint, worker.registry, worker.settings

    def still_leads() -> bool:
        if deadline.expired() or worker.wants_to_leave:
            return False
        job = registry.find_job(endpoint, deadline)[1]
        return job is not None and job[1] == leader

    def check() -> None:
        if client.ended():
            raise AbortedError("the job withdrew its invitation.")

    client = AdmissionClient(endpoint.member, leader, record.key(settings.secret))
    with contextlib.closing(client):
        if (message := client.await_invitation(still_leads)) is None:
            return time.sleep(IDLE_SECONDS)
        invitation = Fields(message, "invitation")
        size = invitation.count("size", range(2, MAX_RANKS + 1))
        rank = invitation.count("rank", range(1, size))
        store = registry.admission_store(invitation.count("admission_id"))
        record = replace(record, generation=invitation.count("generation"))
        if size in worker.sizes:
            record = replace(record, state=RUNNING)
        context = None
        try:
            context, second = form_second_group(store, rank, size, settings, check)
            worker.state.receive(second, 0, may_go_back=worker.job_nonce is None)
            members = exchange_members(second, endpoint.member)
            worker.keeper = registry.keeper(endpoint, record.with_members(members))
            second.barrier().wait()
            context = worker.group._adopt(context)
            worker.members = members
            log.info("Joined at step %d, as rank %d of %d.", worker.state.step, rank, size)
        except FAILED_ADMISSION as error:
            if shortage(error):
                raise
            worker.admission_error = f" Its last try failed: {error}"
            log.info("Joining failed, and will be tried again: %s", error)
        finally:
            if context is not None:
                context.close(0)
