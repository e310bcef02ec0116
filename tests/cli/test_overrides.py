from pathlib import Path

import pytest

from sb3_safe import parse_overrides


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 3e-4),
        ("-1_000", -1000),
        ("TRUE", True),
        ("false", False),
        ("Null", None),
        ("None", None),
        ("(1, 'step')", (1, "step")),
        ("{'net_arch': [64, 64], 'ortho_init': false}", {"net_arch": [64, 64], "ortho_init": False}),
        ("'true'", "true"),
        ("'a#b'", "a#b"),
    ],
)
def test_literals_are_parsed(text, value):
    parsed = parse_overrides([f"key={text}"])["key"]
    assert parsed == value and type(parsed) is type(value)


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/path?key=val",
        "CartPole-v1",
        "",
        " a b ",
        "007",
        "1#2",
        "2024-01-02",
        "{[]: 1}",
        "...",
        "nan",
        "\0",
        "(" * 999,
    ],
    ids=lambda text: repr(text[:24]),
)
def test_non_literals_stay_strings(text):
    assert parse_overrides([f"key={text}"]) == {"key": text}


def test_code_is_not_evaluated():
    code = "__import__('pathlib').Path('ran').touch()"
    assert parse_overrides([f"key={code}"]) == {"key": code}
    assert not Path("ran").exists()


@pytest.mark.parametrize(("item", "message"), [("gamma", "has no '='"), ("=3", "empty key"), (" =3", "empty key")])
def test_malformed_item_is_rejected(item, message):
    with pytest.raises(ValueError, match=message):
        parse_overrides([item])
