import json

import pytest

from api.http.json import MAX_CONTAINERS, MAX_VALUES, BadJson, check_structure, parse_json

TRICKY_STRINGS = ["[{" * MAX_CONTAINERS, '"[', "\\", '\\"{', "\\\\", "é["]


def document(num_containers):
    return [*TRICKY_STRINGS, *[{}] * (num_containers - 2), *TRICKY_STRINGS, []]


def test_brackets_in_strings_are_not_containers():
    assert parse_json(json.dumps(document(MAX_CONTAINERS)).encode()) == document(MAX_CONTAINERS)


def test_one_container_too_many_is_refused():
    with pytest.raises(BadJson, match=f"more than {MAX_CONTAINERS} arrays and objects"):
        parse_json(json.dumps(document(MAX_CONTAINERS + 1)).encode())


def test_an_unclosed_string_hides_nothing_in_the_next_document():
    half = b"[" * (MAX_CONTAINERS // 2)
    check_structure([half, b'"[', half])
    with pytest.raises(BadJson, match="arrays and objects"):
        check_structure([half, b'["', half])


@pytest.mark.parametrize("slice_bytes", [1, 2, 3, 5])
def test_an_escape_may_span_two_slices(monkeypatch, slice_bytes):
    monkeypatch.setattr("api.http.json.SLICE_BYTES", slice_bytes)
    check_structure([json.dumps(document(MAX_CONTAINERS)).encode()])
    with pytest.raises(BadJson, match="arrays and objects"):
        check_structure([json.dumps(document(MAX_CONTAINERS + 1)).encode()])


def test_values_are_limited_but_not_commas_in_strings():
    assert len(parse_json(json.dumps(["," * 2 * MAX_VALUES]).encode())) == 1
    with pytest.raises(BadJson, match=f"more than {MAX_VALUES} values"):
        parse_json(json.dumps([0] * (MAX_VALUES + 2)).encode())
