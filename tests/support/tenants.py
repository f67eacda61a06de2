"""Keys files, and callers who have a key."""

import copy
import json

import httpx2


def write_keys(path, **tenants):
    """Write a keys file. Each tenant's key is its name and `-key`, unless it is given `keys`."""
    lines = []
    for name, fields in tenants.items():
        lines.append(f"[tenants.{name}]")
        lines += [f"{field} = {json.dumps(value)}" for field, value in ({"keys": [f"{name}-key"]} | fields).items()]
    path.write_text("\n".join(lines))
    return path


def as_tenant(api, name):
    """Return the same API, called with a tenant's key."""
    caller = copy.copy(api)
    headers = {"authorization": f"Bearer {name}-key"}
    caller.http = httpx2.Client(base_url=api.url, timeout=60, trust_env=False, headers=headers)
    return caller


def totals(api, name):
    usage = api.http.get("/usage").json()["tenants"][name]
    return {counter: amount for counter, amount in usage.items() if isinstance(amount, int)}
