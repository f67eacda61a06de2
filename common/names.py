"""How models are named in settings."""

from pathlib import Path


def split_revision(name: str) -> tuple[str, str | None]:
    """A Hub id may be followed by `@revision`. A path is taken whole."""
    model_id, _, revision = (name, "", "") if Path(name).expanduser().exists() else name.partition("@")
    return model_id, revision or None
