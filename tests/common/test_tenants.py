import hashlib

import pytest

from common.settings import ApiSettings
from common.tenants import BadKeysFile, hash_key, parse_keys_file

HASHED = "sha256:" + hashlib.sha256(b"hidden").hexdigest()


def test_keys_are_plain_or_hashed_in_a_file_as_windows_saves_it():
    text = f'\ufeff[tenants.mill]\r\nkeys = ["größe", "{HASHED}"]\r\nweight = 3\r\nmodels = ["a"]\r\n'
    keys = parse_keys_file(text.encode(), ["root"])
    mill = keys.tenants["mill"]
    assert (mill.weight, mill.may_use("a"), mill.may_use("b"), mill.owners) == (3, True, False, ("mill",))
    assert keys.by_key_hash[hash_key("größe".encode())] is keys.by_key_hash[hash_key(b"hidden")] is mill
    assert hash_key(HASHED.encode()) not in keys.by_key_hash
    assert keys.by_key_hash[hash_key(b"root")].admin


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "one or more sections"),
        ('[tenant.a]\nkeys = ["secret"]', "one or more sections"),
        ('[tenants.a]\nkeys = ["secret"', "not TOML"),
        ('[tenants.a]\nkeys = "secret"', "tenant a is wrong.*keys"),
        ('[tenants.a]\nkeys = ["secret"]\nwieght = 2', "wieght"),
        ('[tenants.a]\nkeys = ["secret"]\nweight = 0', "weight"),
        ('[tenants.a]\nkeys = ["secret"]\nweight = nan', "weight"),
        ('[tenants.a]\nkeys = ["secret"]\ntokens_per_minute = 0', "tokens_per_minute"),
        ('[tenants.a]\nkeys = [""]', "empty"),
        ('[tenants.a]\nkeys = ["sha256:secret"]', "64 hex digits"),
        ('[tenants.a]\nkeys = ["secret"]\n[tenants.b]\nkeys = ["secret"]', "b has a key that the tenant a"),
        ('[tenants.a]\nkeys = ["root"]', "--api-key has too"),
        ('[tenants.default]\nkeys = ["secret"]', "stands for --api-key"),
        ('[tenants."a}:b"]\nkeys = ["secret"]', "needs a name"),
    ],
)
def test_a_mistake_is_named_without_any_key(text, cause):
    with pytest.raises(BadKeysFile, match=cause) as caught:
        parse_keys_file(text.encode(), ["root"])
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(("given", "keys"), [("a,b", ("a,b",)), ('["a", "b"]', ("a", "b")), ("", ()), ("[a", ("[a",))])
def test_an_api_key_may_have_commas(given, keys):
    assert ApiSettings(api_key=given).api_key == keys
