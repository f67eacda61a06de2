"""The manual's table of families says what the specs do. `test_decoder.py` runs each through shards and drafts."""

import copy
import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from common.images.families import VISION
from tests.support import vision
from tests.support.checkpoints import SHAPES, USUAL
from tests.support.families import VARIANTS
from worker.models.families import FAMILIES, describe
from worker.models.spec.mixers import AttentionSpec, LatentAttentionSpec

MANUAL = (Path(__file__).parents[3] / "docs/models.md").read_text()
TABLE = MANUAL[MANUAL.index("| Family | `model_type` |") :].partition("\n\n")[0]
ROWS = [[cell.strip() for cell in line.split("|")[2:-1]] for line in TABLE.splitlines()[2:]]


def names_in(cell):
    return re.findall(r"`(\w+)`", cell)


def text_config_of(wrapper):
    return AutoConfig.for_model(wrapper, **copy.deepcopy(vision.FAMILIES[wrapper][0])).text_config


def specs_of(model_types):
    for variant in VARIANTS.values():
        if (family := variant["family"]) in model_types:
            settings = {name: value for name, value in variant.items() if name not in ("family", "dtype", "shard_size")}
            yield describe(
                AutoConfig.for_model(
                    family, **copy.deepcopy({"vocab_size": 403} | SHAPES.get(family, USUAL) | settings)
                )
            )


def form_of_cache(mixer):
    if isinstance(mixer, AttentionSpec):
        return "KV, windows" if mixer.heads.window else "KV"
    return "Latents" if isinstance(mixer, LatentAttentionSpec) else "states"


def test_every_family_is_listed_once():
    assert sorted(name for row in ROWS for name in names_in(row[0])) == sorted(FAMILIES)
    assert sorted(name for row in ROWS for name in names_in(row[-1])) == sorted(VISION.keys() - {"mllama"})


@pytest.mark.parametrize("row", ROWS, ids=lambda row: names_in(row[0])[0])
def test_what_a_family_gets(row):
    model_types, cache, prefix_cache, shards, drafts, wrappers = row
    specs = list(specs_of(names_in(model_types)))
    forms = {form for spec in specs for mixer in spec.mixers if mixer for form in form_of_cache(mixer).split(", ")}
    assert set(cache.split(", ")) == forms
    assert prefix_cache == ("Snapshots" if "states" in forms else "Yes")
    assert shards == "Yes"
    assert {drafts} == {"MTP" if spec.mtp else "Yes" for spec in specs}
    assert all(text_config_of(wrapper).model_type in names_in(model_types) for wrapper in names_in(wrappers))
