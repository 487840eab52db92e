import enum
import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eventbus as bus
from eventbus import REDACTED
from tests.events.samples import raised

# Built at run time, so that no scanner takes this file for a leak. Each holds a run of Q or of 1.
Q = "Q" * 160
SHAPES = [
    ("openai_key", "sk-proj-" + Q[:130]),
    ("openai_key", "sk-" + Q[:48]),
    ("anthropic_key", "sk-ant-api03-" + Q[:95]),
    ("aws_key", "AKIA" + Q[:16]),
    ("aws_key", "ABSK" + Q[:120]),
    ("aws_key", "bedrock-api-key-" + Q[:40]),
    ("github_token", "ghp_" + Q[:36]),
    ("github_token", "github_pat_" + Q[:82]),
    ("google_key", "AIza" + Q[:35]),
    ("slack_token", "xoxb-1111-1111-" + Q[:24]),
    ("slack_token", "xapp-1-" + Q[:24]),
    ("stripe_key", "sk_live_" + Q[:24]),
    ("stripe_key", "rk_test_" + Q[:10]),
    ("huggingface_token", "hf_" + Q[:34]),
    ("huggingface_token", "api_org_" + Q[:34]),
    ("jwt", f"eyJ{Q[:20]}.eyJ{Q[:20]}.{Q[:20]}"),
    ("jwt", f"eyJ{Q[:20]}.eyJ{Q[:20]}."),
    ("private_key", f"-----BEGIN RSA PRIVATE {'KEY'}-----\n{Q}\n-----END RSA PRIVATE KEY-----"),
    ("private_key", f"-----BEGIN PGP PRIVATE {'KEY'} BLOCK-----\\n{Q}\\n-----END PGP PRIVATE KEY BLOCK-----"),
    ("email", "QQQQ.o'neil+tag@mail.example.co.uk"),
    ("email", "joséQQQQ@example.com"),
    ("phone", "+44 20 7946 1111"),
    ("phone", "+1 (415) 555-1111"),
    ("card_number", "4111 1111 1111 1111"),
    ("card_number", "4111-1111-1111-1111"),
    ("card_number", "4" + "1" * 15),
    ("iban", "GB82 WEST 1234 5698 7654 32"),
    ("us_ssn", "536-22-1234"),
    ("iban", "DE89370400440532013000"),
]


def nested_json(value):
    return json.dumps(json.dumps(json.dumps(value)))


@pytest.mark.parametrize(("kind", "value"), SHAPES, ids=[kind for kind, _ in SHAPES])
@pytest.mark.parametrize(
    "around", ["{}", "use {} now", "请用{}谢谢", "ключ:{}!", '{{"a": "{}"}}', "x={}&y=1", "a\n{}\nb"]
)
def test_each_shape_becomes_its_kind_and_nothing_else_changes(kind, value, around):
    assert REDACTED.apply(around.format(value)) == around.format(f"[REDACTED:{kind}]")


@pytest.mark.parametrize(("kind", "value"), [*SHAPES, ("secret", "password=QQQQ")], ids=lambda value: value[:9])
@pytest.mark.parametrize("before", ["密钥", "line\n", "\t", "\x1b[31m", "q%3D"])
@pytest.mark.parametrize("escape", [str, json.dumps, lambda text: json.dumps(json.dumps(text)), ascii])
def test_escapes_hide_nothing(kind, value, before, escape):
    redacted = REDACTED.apply(escape(before + value))
    assert f"[REDACTED:{kind}]" in redacted
    assert "QQQQ" not in redacted


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"password": ")abc", "token": ", d"}', '{"password": "_", "token": "_"}'),
        ('password: ")abc"', 'password: "_"'),
        ("DB_PASSWORD=k9(abc PASSWORD=ab\\tc", "DB_PASSWORD=_ PASSWORD=_"),
        ("http://CORP\\nick:abc@proxy:8080", "http://[REDACTED:url_credentials]@proxy:8080"),
        ("100%4111111111111111: declined", "100%[REDACTED:card_number]: declined"),
        ("token=abc => done", "token=_ => done"),
        ('api_key: str = "a b"', 'api_key: str = "_"'),
        ('password := f"a b"; token=SecretStr("c")', 'password := f"_"; token=SecretStr("_")'),
        ('password = """a"b"""', 'password = """_"""'),
        ('{"password":\n  "a b"}', '{"password":\n  "_"}'),
        ("**Password:** abc, API key: def", "**Password:** _, API key: _"),
        ("PASSWORD=abc&def password=true-abc", "PASSWORD=_ password=_"),
        ('Cookie: a="b"; sid=c', "Cookie: _"),
        ("curl -H 'Authorization: Key abc' host", "curl -H 'Authorization: _' host"),
        ('{"credentials": {"a": {"b": 1}, "v": 2}, "n": 1}', '{"credentials": _, "n": 1}'),
        ("password: |\n  abc\n  def\nhost: h", "password: _\nhost: h"),
        ("- name: DB_PASSWORD\n  value: abc", "- name: DB_PASSWORD\n  value: _"),
        ("['mysql', '--password', 'abc', '-v']", "['mysql', '--password', '_', '-v']"),
        ("OPENAI_KEY=a REDIS_PASS=b clientsecret=c h/?sig=d", "OPENAI_KEY=_ REDIS_PASS=_ clientsecret=_ h/?sig=_"),
        (json.dumps({"env": "PASSWORD=abc\nHOST=db"}), json.dumps({"env": "PASSWORD=_\nHOST=db"})),
        (nested_json({"password": 'a"b', "n": 1}), nested_json({"password": "_", "n": 1})),
        ("https:\\/\\/u:abc@h", "https:\\/\\/[REDACTED:url_credentials]@h"),
        ("postgres://admin:p@ss@db.internal/x", "postgres://[REDACTED:url_credentials]@db.internal/x"),
        ("redis://:hunter2@cache:6379", "redis://[REDACTED:url_credentials]@cache:6379"),
        ("https://h/x?key=abc&page=2", "https://h/x?key=_&page=2"),
        ("https://h/x?a=1&access_token=abc", "https://h/x?a=1&access_token=_"),
        ("DB_PASSWORD=hunter2 DEBUG=1", "DB_PASSWORD=_ DEBUG=1"),
        ("export AWS_SECRET_ACCESS_KEY='a b'", "export AWS_SECRET_ACCESS_KEY='_'"),
        ('{"apiKey": "a\\"b", "n": 1}', '{"apiKey": "_", "n": 1}'),
        ('{"pin_secret": 1234, "n": 1}', '{"pin_secret": _, "n": 1}'),
        (json.dumps(json.dumps({"password": "a b", "n": 1})), json.dumps(json.dumps({"password": "_", "n": 1}))),
        ("Authorization: Basic YWxhZGRpbg==\nHost: h", "Authorization: _\nHost: h"),
        ("Cookie: a=1; b=2\nHost: h", "Cookie: _\nHost: h"),
        ("[(b'x-api-key', b'abc')]", "[(b'x-api-key', b'_')]"),
        ("Config(password='abc', user='u')", "Config(password='_', user='u')"),
        ("--password hunter2 --user u", "--password _ --user u"),
        ("sent Bearer abc123def456ghi", "sent Bearer [REDACTED:bearer_token]"),
        ("line\\nsk-" + Q[:48], "line\\n[REDACTED:openai_key]"),
        (f"https://hooks.slack.com/services/{Q[:44]}", "https://hooks.slack.com/services/[REDACTED:slack_token]"),
        ("/?to=ada%40example.com&n=1", "/?to=[REDACTED:email]&n=1"),
        ("4111 1111 1111 1111 12 29", "[REDACTED:card_number] 12 29"),
        ("see data:image/png;base64,QUJDRA== here", "see [image/png, 4 bytes] here"),
    ],
)
def test_secrets_inside_strings(text, expected):
    redacted = REDACTED.apply(text)
    assert redacted.replace("[REDACTED:secret]", "_") == expected
    assert REDACTED.apply(redacted) == redacted


@pytest.mark.parametrize(
    "name",
    "access_token dbPassword X-API-Key APIKey Authorization client_secret SECRET_ACCESS_KEY "
    "set-cookie api.key token".split(),
)
def test_a_secret_key_name_hides_its_value_in_mappings_and_pairs(name):
    value = [{name: {"deep": "QQQQ"}}, [(name, "QQQQ")], [[name.encode(), b"QQQQ"]], {"Name": name, "Value": "QQQQ"}]
    value += [["run", f"--{name}", "QQQQ"], {enum.Enum("Key", {"A": name}).A: "QQQQ"}]
    assert "QQQQ" not in str(bus.Event(span=bus.Span("s", metadata={name: "QQQQ"})).to_tracing_info(masking=REDACTED))
    assert "QQQQ" not in str(REDACTED.apply(value))


@pytest.mark.parametrize(
    "name", "input_tokens maxTokens keyword authority author key token_count secretary monkey next_page_token".split()
)
def test_other_key_names_stay(name):
    value = [{name: "value"}, f"{name}=value", f'"{name}": "value"']
    assert REDACTED.apply(value) == value


@pytest.mark.parametrize(
    "text",
    [
        "2026-12-25T10:11:12.123456+01:00",
        "2026-12-25 10:11:12 +0100",
        "1798186531701572075",
        "v1.22.333+build.20261225 and 1.0.0+20261225101112",
        "lodash@4.17.21 and logo@2x.png and @scope/pkg@latest",
        "da39a3ee5e6b4b0d3255bfef95601890afd80709",
        "41111111-1111-1111-1111-111111111111",
        "41111111-1111-1111-a111-111111111111",
        "0.4111111111111111 and +12.345678901",
        "task-admin-dashboard-overview-page-for-everyone",
        "http://localhost:8080/users/@me",
        "The token is a word. Bearer instruments pay. if password == other",
        "4111 1111 1111 1112",
        "20201101012722 and run-20241008-093805",
        "+2026-12-25 08:00:46",
        'name = input("Password: ") or "x"',
        "def f(password: str, token=None): g(password=password, token=self.token, auth=find())",
        '["password", "username", "email"]',
    ],
)
def test_ordinary_text_stays(text):
    assert REDACTED.apply(text) == text


@given(st.uuids() | st.binary(min_size=16, max_size=32).map(bytes.hex) | st.datetimes())
def test_uuids_hashes_and_timestamps_stay(value):
    assert REDACTED.apply(f"id {value} seen") == f"id {value} seen"


def test_inline_media_becomes_its_type_and_size():
    parts = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": "QUJD" * 100}},
        {"type": "input_audio", "input_audio": {"format": "wav", "data": "QUJD"}},
        b"\x89PNG\xff",
    ]
    image, audio, raw = REDACTED.apply(parts)
    assert (image["source"]["data"], audio["input_audio"]["data"]) == (
        "[image/jpeg, 300 bytes]",
        "[audio/wav, 3 bytes]",
    )
    assert raw == "[binary, 5 bytes]"
    unlabelled = {"result": "iVBORw0KGgoA" * 40, "format": "csv", "data": "hello"}
    assert REDACTED.apply(unlabelled) == {**unlabelled, "result": "[image/png, 360 bytes]"}


def test_causes_notes_and_groups_are_redacted_and_kept():
    key = SHAPES[1][1]
    member = ValueError(f"member {key}")
    member.add_note(f"note {key}")
    member.__cause__ = raised(KeyError({"cause": key}))
    info = bus.ExceptionRaisedEvent(exception=ExceptionGroup(key, [member])).to_tracing_info(masking=REDACTED)
    assert "QQQQ" not in json.dumps(info)
    assert info["exception.traceback"].count("[REDACTED:openai_key]") == 4


@pytest.mark.parametrize("limit", range(8, 70, 6))
def test_redaction_comes_before_truncation(limit):
    text = REDACTED.derive(max_text=limit).apply("padding " + SHAPES[1][1] + " tail" * 40)
    assert "Q" not in text
    assert "[TRUNCATED: " in text


@given(
    st.text(string.ascii_letters + string.digits + "!@#$%^&*(),. ", min_size=1, max_size=12),
    st.sampled_from(['{{"password": "{}"}}', "password='{}'", 'DB_PASSWORD="{}"', 'password: "{}"']),
)
def test_any_quoted_password_goes(start, template):
    assert "QQQQ" not in REDACTED.apply(template.format(start + "QQQQ"))


def planted(secret):
    def wrap(inner):
        return st.one_of(
            st.tuples(st.integers(), inner),
            st.dictionaries(st.text(), inner, min_size=1, max_size=2),
            inner.map(lambda value: bus.Message([value])),
            inner.map(ValueError),
            inner.map(repr),
        )

    leaves = st.tuples(st.text(), st.text()).map(lambda pair: f"{pair[0]} {secret} {pair[1]}")
    return st.recursive(leaves | leaves.map(lambda text: {text: 1}) | leaves.map(str.encode), wrap, max_leaves=4)


@given(st.sampled_from([value for _, value in SHAPES if "QQQQ" in value and value.isascii()]).flatmap(planted))
def test_a_secret_planted_at_any_position_is_absent(value):
    event = bus.CustomEvent(data=value, span=bus.Span("s", metadata={"m": value}))
    assert "QQQQ" not in json.dumps([event.to_tracing_info(masking=REDACTED), event.to_tracing_info(), repr(event)])
