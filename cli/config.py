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
        if "model_settings" in values or "model_settings" in given:
            raise StartupError(f"--config {path} has [models] sections: put what --model-settings says in those")
        _move_to_sections(values, models, path)
        of_models = _from_sections(_chosen(models, given.get("model_id"), path), given)
        of_models["served_model_name"][:0] = _as_list(given.get("served_model_name", []))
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
    for name, value in values.items():
        if value == "":
            raise StartupError(f"--config {path} leaves {name} empty: give it a value, or leave it out")
    return values


def _move_to_sections(values: Values, models: dict[str, Values], path: Path) -> None:
    """Keep what belongs to one model with it, also in a process that serves only another."""
    first = next(iter(models.values()))
    for name in values.keys() & FIRST_MODEL_SETTINGS:
        first.setdefault(name, values.pop(name))
    for entry in _as_list(values.pop("served_model_name", [])):
        served_name, _, model_id = entry.partition("=")
        section = models[_section_of(model_id, models, path)] if model_id else first
        section["served_model_name"] = [*_as_list(section.get("served_model_name", [])), served_name]


def _chosen(models: dict[str, Values], wanted: Any, path: Path) -> dict[str, Values]:
    """Keep the sections that --model-id names. Without it, keep all."""
    if wanted is None:
        return models
    chosen = {}
    for entry in _as_list(wanted):
        name = _section_of(entry, models, path)
        chosen[name] = models[name]
        _, revision = split_revision(entry)
        if revision:
            model_id, _ = _split_id(name, models[name])
            chosen[name] |= {"model_id": f"{model_id}@{revision}"}
    return chosen


def _section_of(entry: str, models: dict[str, Values], path: Path) -> str:
    """Find a section by its own name or by its model's id."""
    wanted, _ = split_revision(entry)
    for name, section in models.items():
        model_id, _ = _split_id(name, section)
        if wanted in (name, model_id):
            return name
    raise StartupError(f"the model {wanted} has no section in --config {path}: give one of {', '.join(models)}")


def _from_sections(models: dict[str, Values], given: Mapping[str, Any]) -> Values:
    """Restate the sections as the settings that name models, and as `model_settings`."""
    values: Values = {"model_id": [], "served_model_name": [], "model_settings": {}}
    overridden = set(given)
    for name, section in models.items():
        model_id, revision = _split_id(name, section)
        if not revision and "revision" not in given:  # as with flags, an `@revision` wins over all else
            revision = section.get("revision")
        names = [name] if split_revision(name)[0] != model_id else []
        names += _as_list(section.get("served_model_name", []))
        values["model_id"].append(f"{model_id}@{revision}" if revision else model_id)
        values["served_model_name"] += [f"{served_name}={model_id}" for served_name in names]
        others = section.keys() - {"model_id", "revision", "served_model_name", *overridden}
        values["model_settings"][model_id] = {setting: section[setting] for setting in others}
        overridden.difference_update(FIRST_MODEL_SETTINGS)
    return values


def _split_id(name: str, section: Values) -> tuple[str, str | None]:
    return split_revision(str(section.get("model_id", name)))


def _as_list(value: Any) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list) else str(value).split(",")
