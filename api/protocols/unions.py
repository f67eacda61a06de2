"""For fields and routes that take one of several kinds of object. Their errors are about the kind that was meant."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Union

from pydantic import BaseModel, Discriminator, GetPydanticSchema, Tag

from api.protocols.base import Body

PROMPT_FIELDS = ("inputs", "messages", "prompt", "input")


def by_prompt_field(*bodies: type[Body]) -> GetPydanticSchema:
    """Tell bodies apart by the field that holds the prompt. Of two with the same field, the first is the default."""
    field_of = {body: next(field for field in PROMPT_FIELDS if field in body.model_fields) for body in bodies}

    def choose(data: Any) -> type[Body] | None:
        given = data if isinstance(data, dict) else getattr(data, "__dict__", {})
        fitting = [body for body in bodies if given.get(field_of[body]) is not None]
        return next((body for body in fitting if body.claims(given)), fitting[0] if fitting else None)

    names = ", ".join(f"`{field}`" for field in PROMPT_FIELDS if field in field_of.values())
    return _union(bodies, choose, f"should have one of {names}")


def by_type(
    kinds: Mapping[str | None, type[BaseModel]], other: Callable[[str], type[BaseModel] | None] = lambda _: None
) -> GetPydanticSchema:
    """Tell objects apart by their `type`. The key None is for those without one, and `other` for unlisted types."""

    def choose(data: Any) -> type[BaseModel] | None:
        match data:
            case {"type": str(type_)}:
                return kinds.get(type_) or other(type_)
            case dict():
                return kinds.get(None)
        return None

    names = ", ".join(f"`{type_}`" for type_ in kinds if type_)
    return _union(tuple(dict.fromkeys(kinds.values())), choose, f"should be an object whose `type` is one of {names}")


def string_or(string: Any, other: Any) -> GetPydanticSchema:
    """Take a string as the first type, and any other value as the second."""
    discriminator = Discriminator(lambda data: "<string>" if isinstance(data, str) else "<other>")
    union: Any = Annotated[Annotated[string, Tag("<string>")] | Annotated[other, Tag("<other>")], discriminator]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(union))


def _union(
    members: tuple[type[BaseModel], ...], choose: Callable[[Any], type[BaseModel] | None], message: str
) -> GetPydanticSchema:
    def tag_of(data: Any) -> str | None:
        member = type(data) if type(data) in members else choose(data)
        return f"<{member.__name__}>" if member else None

    discriminator = Discriminator(tag_of, custom_error_type="kind", custom_error_message=message)
    tagged = tuple(Annotated[member, Tag(f"<{member.__name__}>")] for member in members)
    union: Any = Annotated[Union[tagged], discriminator]  # noqa: UP007
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(union))
