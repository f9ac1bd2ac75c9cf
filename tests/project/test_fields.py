"""The JSON checker. tests/cli/test_commands.py has its messages for the fields of a trace."""

import re

import pytest

from pgsdk._common.fields import MAX_ITEMS, Fields, Malformed, load_json
from pgsdk._native import MAX_RANKS


def test_a_list_has_room_for_every_rank_of_the_largest_group():
    assert MAX_ITEMS == MAX_RANKS


@pytest.mark.parametrize(
    ("data", "kind", "allowed", "message"),
    [
        (b'{"a": "\xff"}', str, None, "it is not JSON, as it is not UTF-8"),
        (b'{"a": 1}', bool, None, "top.a is 1, but must be a boolean"),
        (b'{"a": true}', int, None, "top.a is true, but must be an integer"),
        (b'{"a": 3}', int, range(3), "top.a is 3, but must be an integer from 0 to 2"),
        (b"{}", list, None, "top.a is missing, but must be a list"),
        (
            b'{"a": "x\\n"}',
            str,
            re.compile("x"),
            r'top.a is "x\n", but must be a string that matches x',
        ),
    ],
)
def test_an_error_names_the_field_its_value_and_what_it_must_be(data, kind, allowed, message):
    with pytest.raises(Malformed) as caught:
        Fields(load_json(data), "top").get("a", kind, allowed)
    assert str(caught.value) == message
