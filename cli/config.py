"""`--config FILE`: the settings in TOML, with a section `[models.NAME]` for each model."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.errors import StartupError
from common.names import split_revision
from common.settings import FIRST_MODEL_SETTINGS, ServeSettings, Settings

Values = dict[str, Any]


def read_config(path: Path, settings: type[Settings], given: Mapping[str, Any]) -> Values:
    """Return a role's settings from the file, and those that are `given` as flags or variables, which win."""
    try:
        document = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StartupError(f"--config {path} cannot be read: {error}") from error
    sections = document.pop("models", {})
    if not isinstance(sections, dict) or not all(isinstance(section, dict) for section in sections.values()):
        raise StartupError(f"--config {path} should give each model as a section [models.NAME]")
    values = _by_setting(document, path)
    if sections:
        if "model_id" in values:
            raise StartupError(f"--config {path} has both model_id and [models] sections: give each model a section")
        models = {name: _by_setting(section, path) for name, section in sections.items()}
        _move_to_first_section(values, models)
        of_models = _from_sections(_chosen(models, given.get("model_id"), path), given)
        # What names models adds to the sections, and does not replace them.
        whole = values | dict(given)
        of_models["served_model_name"][:0] = _as_list(whole.get("served_model_name", []))
        if "model_settings" in whole:
            raise StartupError(f"--config {path} has [models] sections: put what --model-settings says in those")
        given = dict(given) | of_models
    # One file serves every role, and each takes its own.
    return {name: value for name, value in (values | dict(given)).items() if name in settings.model_fields}


def _by_setting(table: Values, path: Path) -> Values:
    """Name a table's values as the settings are named. A key may have dashes, as its flag does."""
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for name in values.keys() - ServeSettings.model_fields.keys():
        similar = difflib.get_close_matches(name, ServeSettings.model_fields, n=1, cutoff=0.75)
        advice = f"did you mean {similar[0]}?" if similar else 'a section\'s name needs quotes if it has a "."'
        raise StartupError(f"--config {path} has {name!r}, which is not a setting: {advice}")
    return values


def _move_to_first_section(values: Values, models: dict[str, Values]) -> None:
    """Keep what belongs to the first model with it, also in a process that serves only another."""
    first = next(iter(models.values()))
    for name in values.keys() & FIRST_MODEL_SETTINGS:
        first.setdefault(name, values.pop(name))
    names = _as_list(values.get("served_model_name", []))
    values["served_model_name"] = [name for name in names if "=" in name]
    first["served_model_name"] = [name for name in names if "=" not in name] + _as_list(
        first.get("served_model_name", [])
    )


def _chosen(models: dict[str, Values], wanted: Any, path: Path) -> dict[str, Values]:
    """Keep the sections that --model-id names, by their own names or by their ids. Without it, keep all."""
    if wanted is None:
        return models
    chosen = {}
    for entry in _as_list(wanted):
        model_id, revision = split_revision(entry)
        matches = (name for name, section in models.items() if model_id in (name, _split_id(name, section)[0]))
        name = next(matches, None)
        if name is None:
            raise StartupError(
                f"--model-id {model_id} has no section in --config {path}: give one of {', '.join(models)}"
            )
        chosen[name] = models[name]
        if revision:
            chosen[name] |= {"model_id": _split_id(name, chosen[name])[0], "revision": revision}
    return chosen


def _from_sections(models: dict[str, Values], given: Mapping[str, Any]) -> Values:
    """Restate the sections as the settings that name models, and as `model_settings`."""
    values: Values = {"model_id": [], "served_model_name": [], "model_settings": {}}
    for name, section in models.items():
        model_id, revision = _split_id(name, section)
        names = [name] if split_revision(name)[0] != model_id else []
        names += _as_list(section.get("served_model_name", []))
        values["model_id"].append(f"{model_id}@{revision}" if revision and "revision" not in given else model_id)
        values["served_model_name"] += [f"{served_name}={model_id}" for served_name in names]
        others = section.keys() - {"model_id", "revision", "served_model_name", *given}
        values["model_settings"][model_id] = {setting: section[setting] for setting in others}
    return values


def _split_id(name: str, section: Values) -> tuple[str, str | None]:
    model_id, revision = split_revision(str(section.get("model_id", name)))
    return model_id, revision or section.get("revision")


def _as_list(value: Any) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list) else str(value).split(",")
