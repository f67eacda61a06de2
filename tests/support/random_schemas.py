"""Random JSON schemas, each with a way to draw values that meet it."""

KEYS = ["path", "path_2", "old", "n", "items", "type", "name", "a-b", "größe"]
PLAIN = [
    "",
    "007",
    "7",
    "true",
    "null",
    "[1]",
    "{}",
    "  if a < b:",
    "x = <T>(y) & z, w: 1}",
    "日本語 😀",
    "<b>bold</b> ",
]
TRICKY = [*PLAIN, "\n  two\nlines\n", 'say "it"', "it's", "C:\\new\\x", "\t\x01", "</function>", "a\n\n"]


def random_schema(chance, strings, depth=0):
    """Return a schema, and a function that draws a value for it."""
    scalars = [
        ({"type": "string"}, lambda: chance.choice(strings)),
        ({"type": "string"}, lambda: chance.choice(strings) + chance.choice(strings)),
        ({"type": "string", "minLength": 1, "maxLength": 5}, lambda: chance.choice(["007", " a", "日本"])),
        ({"type": "string", "pattern": r"^\d+[a-c]?$"}, lambda: chance.choice(["12", "0b"])),
        ({"type": "string", "format": "date"}, lambda: "2026-01-31"),
        ({"type": "string", "enum": ["1", "10", "a b"]}, lambda: chance.choice(["1", "10", "a b"])),
        ({"type": "integer", "minimum": -5}, lambda: chance.choice([-5, 0, 7, 120])),
        ({"type": "number"}, lambda: chance.choice([-0.5, 3, 1.25e-7])),
        ({"type": "boolean"}, lambda: chance.random() < 0.5),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, lambda: chance.choice([4, None])),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, lambda: chance.choice(["007", "7", "nothing", None])),
    ]
    draw = chance.random()
    if depth > 2 or draw < 0.7:
        return chance.choice(scalars)
    if draw < 0.85:
        return random_object(chance, strings, depth + 1)
    items, item = random_schema(chance, strings, depth + 1)
    return {"type": "array", "items": items}, lambda: [item() for _ in range(chance.randint(0, 3))]


def random_object(chance, strings, depth=0):
    """Its values have their keys in any order."""
    members = {key: random_schema(chance, strings, depth) for key in chance.sample(KEYS, chance.randint(0, 5))}
    required = [key for key in members if chance.random() < 0.5]
    properties = {key: schema | {"description": "A value."} for key, (schema, _) in members.items()}

    def value():
        keys = [key for key in members if key in required or chance.random() < 0.7]
        return {key: members[key][1]() for key in chance.sample(keys, len(keys))}

    return {"type": "object", "properties": properties, "required": required}, value
