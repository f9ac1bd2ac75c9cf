"""The decoder of objects, on manifests that no sender would write."""

import random
import struct

import pytest
import torch
from support.harness import fails

import pgsdk
from pgsdk._native import decode_manifest

NONE, _, TRUE, INT, FLOAT, TEXT, BYTES, LIST, TUPLE, SET, FROZEN, DICT, PARTS, TENSOR, AGAIN = (
    bytes([code]) for code in range(15)
)
FLOAT32, INT64, QINT8 = 6, 4, 12


def numbers(*values):
    data = bytearray()
    for value in values:
        while value >= 128:
            data.append(value & 127 | 128)
            value >>= 7
        data.append(value)
    return bytes(data)


def integer(value):
    return INT + numbers(2 * value)


def string(value):
    code, data = (TEXT, value.encode()) if isinstance(value, str) else (BYTES, value)
    return code + numbers(len(data)) + data


def holding(code, *items):
    return code + numbers(len(items) // (2 if code == DICT else 1)) + b"".join(items)


def parts(kind, *items):
    return holding(PARTS, string(kind), *items)


def shared(value):
    return bytes([value[0] | 128]) + value[1:]


def again(index):
    return AGAIN + numbers(index)


def tensor(*dimensions, dtype=FLOAT32, device=0, segment=0):
    return TENSOR + numbers(dtype, device, segment, len(dimensions), *sum(dimensions, ()))


def decode(value):
    segments = torch.arange(6.0), torch.tensor([0, 1, 2, 3, 4, 9])
    return decode_manifest(b"\1" + value, [each.view(torch.uint8) for each in segments])


def doubled(times):
    """Tuples that each hold the one before twice."""
    return [
        shared(holding(TUPLE)),
        *(shared(holding(TUPLE, again(i), again(i))) for i in range(times)),
    ]


def colliding(count):
    keys = ((i * (2**61 - 1)).to_bytes(12, "little") for i in range(count))
    return holding(SET, *(parts("int", string(key)) for key in keys))


def sparse(length):
    indices = tensor((1, 6), (6, 1), dtype=INT64, segment=1)
    return parts("sparse_coo", holding(LIST, integer(length)), tensor((6, 1)), indices)


GOOD = holding(
    LIST,
    holding(DICT, string("a"), tensor((2, 1), (3, 2)), integer(300), FLOAT + struct.pack("d", 2)),
    shared(holding(FROZEN, holding(TUPLE, NONE, TRUE), string(b"b"))),
    parts("OrderedDict", holding(DICT, again(0), NONE), holding(DICT)),
    parts("Parameter", tensor((6, 1)), TRUE),
    parts("Size", holding(LIST, integer(3))),
    parts("ndarray", string("<i4"), holding(LIST, integer(6)), tensor((6, 1))),
    sparse(10),
)

BAD = {
    "cut short": [b"", TEXT + numbers(1 << 60), FLOAT],
    "past its end": [NONE + NONE],
    "too long": [INT + b"\xff" * 11],
    "unknown kind": [b"\x7f", parts("eval", string("1")), parts("bytearray", integer(1 << 40))],
    "count out of range": [LIST + numbers(1 << 40), (LIST + numbers(3000)) * 2 + NONE * 3000],
    "reference out of range": [again(0), shared(holding(LIST, again(0)))],
    "limit of 256": [(LIST + numbers(1)) * 100_000 + NONE, (PARTS + numbers(1)) * 257 + NONE],
    "not UTF-8": [TEXT + numbers(1) + b"\xff"],
    "cannot be hashed": [holding(SET, holding(LIST))],
    "keys that are too large": [
        holding(LIST, *doubled(80), holding(SET, again(80))),
        holding(LIST, *doubled(10), *[holding(SET, again(10))] * 5000),
    ],
    "keys with one hash": [colliding(20_000)],
    "does not fit": [
        tensor((7, 1)),
        tensor((6, 2)),
        tensor((1 << 40, 0)),
        tensor((2, 1 << 62), (3, 1 << 62)),
        tensor((1 << 32, 0), (1 << 32, 0), (0, 0)),
        tensor((24, 1), dtype=QINT8),
    ],
    "out of range": [
        tensor(segment=2),
        tensor(dtype=200),
        tensor(device=99),
        tensor(*[(1, 1)] * 65),
    ],
    "could not be rebuilt": [
        sparse(9),
        parts("dtype", string("load")),
        parts("numpy scalar", string("|O8"), string(bytes(8))),
    ],
    "dropped": [holding(LIST, shared(string(bytes(100))), parts("bytearray", again(0)))],
    "\\x1b[2J": [parts("pickle", string("\x1b[2J"), string(b""), holding(LIST))],
}


def test_the_format_is_as_these_tests_write_it():
    mapping, keys, ordered, parameter, size, _, entries = decode(GOOD)
    assert mapping["a"].tolist() == [[0, 2, 4], [1, 3, 5]] and mapping[300] == 2
    assert keys == {(None, True), b"b"} and list(ordered) == [keys]
    assert parameter.requires_grad and size == (3,) and entries.to_dense()[9] == 5
    assert len(decode(colliding(1024))) == 1024
    with fails(pgsdk.UsageError, "format 2", "format 1"):
        decode_manifest(b"\2" + NONE, [])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a receiver with no GPU")
def test_a_tensor_from_a_device_that_the_receiver_lacks_stays_on_the_cpu():
    assert decode(tensor((6, 1), device=1)).tolist() == [0, 1, 2, 3, 4, 5]


def test_bombs_and_garbage_are_refused_at_once():
    for phrase, manifests in BAD.items():
        for manifest in manifests:
            with fails(pgsdk.UsageError, phrase, ranks=[0]):
                decode(manifest)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_manifest_gives_a_value_or_that_error():
    generator, refused = random.Random(0), 0
    for _ in range(5000):
        damaged = bytearray(GOOD)
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(damaged))
            byte = generator.randrange(generator.choice([16, 256]))
            damaged[at : at + generator.randint(0, 1)] = [byte] * generator.randint(0, 1)
        try:
            decode(bytes(damaged))
        except pgsdk.UsageError:
            refused += 1
    assert 2500 < refused < 5000
