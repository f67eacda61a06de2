"""The names by which requests ask for models."""

from collections.abc import Mapping

from api.errors import ModelNotFound
from common.settings import ApiSettings

DEFAULT_MODEL_NAMES = ("tgi", "dummy")  # what TGI's clients send, unless they send the server's URL


def public_names(model_id: str, settings: ApiSettings) -> list[str]:
    """List the names of a model: those of --served-model-name, then its id."""
    names = [name for name, named_id in settings.served_names.items() if named_id == model_id]
    if model_id not in names:
        names.append(model_id)
    return names


def choose_model(
    name: str | None,
    ids_by_name: Mapping[str, str],
    default_prefixes: tuple[str, ...] = (),
) -> str:
    """Return the id of the model that a name stands for. The first is the default."""
    if name and name in ids_by_name:
        return ids_by_name[name]
    means_default = (
        not name or name in DEFAULT_MODEL_NAMES or name.startswith(("http://", "https://", *default_prefixes))
    )
    if means_default and ids_by_name:
        return next(iter(ids_by_name.values()))
    raise ModelNotFound(ids_by_name)
