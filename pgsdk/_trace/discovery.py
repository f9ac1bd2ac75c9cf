"""Finds a job's groups from one of its processes, for `inspect --pid`.

The job files of that process name its peers, and those of the peers on this host name theirs. The
store is asked only if that cannot be all: when a group is still forming, or spans hosts.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

from pgsdk._common.errors import Error, UsageError
from pgsdk._common.fields import Malformed
from pgsdk._common.text import printable
from pgsdk._rendezvous.records import Member
from pgsdk._trace.inspector import FoundClaim, Inspector, Survey
from pgsdk._trace.job_file import JobFile, read_job_files
from pgsdk._trace.stored_claims import open_claims
from pgsdk._trace.waits import process_of


def survey_job(pid: int, inspector: Inspector, note: Callable[[str], None]) -> list[Survey]:
    """Surveys the groups that share processes with `pid`. `note` is told what was left out."""
    is_local = inspector.endpoint.is_local
    nearest = _nearest_files(pid)
    files = _with_peers(nearest, is_local)
    claims = {f.claim.nonce: FoundClaim(f.prefix, f.claim, f.secret) for f in files if f.claim}
    for prefix in {file.prefix for file in files if not (file.claim or file.store_url)}:
        note(f'"{prefix}" is still forming. To see who is missing, inspect its store\'s URL.')
    if not all(file.claim and all(map(is_local, file.claim.members)) for file in files):
        for url, secret in {(file.store_url, file.secret) for file in files if file.store_url}:
            claims |= {each.claim.nonce: each for each in _stored(url, secret, inspector, note)}
    surveys = inspector.survey(sorted(claims.values(), key=lambda found: found.prefix))
    # A container's processes have other pids in their claims, so those are matched by their nonces.
    nonces = {file.claim.nonce for each in nearest.values() for file in each if file.claim}

    def is_nearest(survey: Survey) -> bool:
        pids = (member.pid for member in survey.members if is_local(member))
        return survey.found.claim.nonce in nonces or not nearest.keys().isdisjoint(pids)

    return _connected(surveys, is_nearest)


def _with_peers(
    start: dict[int, list[JobFile]], is_local: Callable[[Member], bool]
) -> list[JobFile]:
    """The files of these processes, of their peers on this host, of theirs, and so on."""
    files, seen = [file for each in start.values() for file in each], set(start)
    for file in files:  # The list grows meanwhile.
        for member in file.claim.members if file.claim else ():
            if member.pid not in seen and is_local(member):
                seen.add(member.pid)
                files += _files_if_own(member.pid)
    return files


def _stored(
    url: str, secret: bytes, inspector: Inspector, note: Callable[[str], None]
) -> Iterator[FoundClaim]:
    try:
        with open_claims(url, secret, inspector.timeout) as stored:
            records = stored.records()
    except Error as error:
        note(f"Groups that are forming, or are on other hosts, may be missing: {printable(error)}")
        return
    for prefix, record in records.items():
        with contextlib.suppress(Malformed):  # Other jobs may share the store.
            if (found := FoundClaim.decode(prefix, record, secret)).secret is not None:
                yield found


def _connected(surveys: Sequence[Survey], is_start: Callable[[Survey], bool]) -> list[Survey]:
    """Those that a chain of shared processes links to one that `is_start`."""
    processes = [set(map(process_of, survey.members)) for survey in surveys]
    reached: set[Hashable] = set()
    new = [each for each, survey in zip(processes, surveys, strict=True) if is_start(survey)]
    while new:
        reached.update(*new)
        new = [each for each in processes if each & reached and not each <= reached]
    return [survey for each, survey in zip(processes, surveys, strict=True) if each & reached]


def _nearest_files(pid: int) -> dict[int, list[JobFile]]:
    """Those of `pid`. A launcher has none, so its descendants' count then. Nor has a data loader's
    worker, or a rank that has made no group yet, so after that its ancestors' do."""
    try:
        if not _is_own(pid):
            raise UsageError(f"process {pid} is another user's. Run inspect as that user.")
        if files := read_job_files(pid):
            return {pid: files}
    except (FileNotFoundError, ProcessLookupError):
        raise UsageError(f"there is no process {pid} on this host.") from None
    except (OSError, Malformed) as error:
        raise UsageError(f"process {pid} cannot be looked at: {printable(error)}.") from None
    parents = _parents()
    if below := {each: f for each in _descendants(pid, parents) if (f := _files_if_own(each))}:
        return below
    ancestor = pid
    while ancestor := parents.pop(ancestor, 0):
        if files := _files_if_own(ancestor):
            return {ancestor: files}
    raise UsageError(
        f"process {pid} has no pgsdk group, nor has its parent or a child. If its program asks for "
        "Gloo, run it again with PGSDK_REPLACE_GLOO=1."
    )


def _status_field(pid: int, name: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    return int(re.findall(rf"^{name}:\s*([0-9]+)", status, re.MULTILINE)[0])


def _is_own(pid: int) -> bool:
    """The kernel checks this too, but not for root, who should not trust what others write."""
    return _status_field(pid, "Uid") == os.getuid()


def _files_if_own(pid: int) -> list[JobFile]:
    try:
        return read_job_files(pid) if _is_own(pid) else []
    except (OSError, Malformed):
        return []


def _parents() -> dict[int, int]:
    parents = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            parents[pid] = _status_field(pid, "PPid")
    return parents


def _descendants(pid: int, parents: dict[int, int]) -> list[int]:
    children = defaultdict(list)
    for child, parent in parents.items():
        children[parent].append(child)
    found = children.pop(pid, [])
    for child in found:
        found += children.pop(child, [])
    return found
