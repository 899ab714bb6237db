"""The Jinja engine against the environment that transformers renders chat templates in."""

import importlib.util
import json
import os
import random
import re
import sys
import time
import unicodedata
import warnings
from datetime import UTC, datetime
from pathlib import Path

import pytest
from harness import PROSE, ROOT, run
from transformers.utils import chat_template_utils

RENDER_TEMPLATE = os.environ.get("RENDER_TEMPLATE", str(ROOT / "build" / "bin" / "render_template"))
REAL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NOW = datetime(2025, 3, 7, 21, 5, 9, tzinfo=UTC)
REFUSAL = re.compile(r"template:[1-9]\d*: .+; .+")


class Refused(str):
    """An error's message in the place of a text."""


@pytest.fixture(autouse=True)
def fixed_clock(monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(int(NOW.timestamp())))
    monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": lambda: NOW}))


def render_all(cases):
    lines = "".join(json.dumps({"template": source, "variables": given}) + "\n" for source, given in cases)
    result = run([RENDER_TEMPLATE], ROOT, input=lines)
    assert result.returncode == 0, result.stderr
    answers = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    assert all(REFUSAL.fullmatch(answer["error"]) for answer in answers if "error" in answer)
    return [answer["text"] if "text" in answer else Refused(answer["error"]) for answer in answers]


def render(source, **variables):
    return render_all([(source, variables)])[0]


def reference(source, variables):
    try:
        with warnings.catch_warnings(action="ignore"):
            return chat_template_utils._compile_jinja_template(source).render(**variables)
    except Exception as error:
        return Refused(repr(error))


def compare(cases):
    """Fails on any wrong text. Returns the count of texts, and the refusals of what transformers renders."""
    rendered, lacking = 0, []
    for (source, variables), got in zip(cases, render_all(cases), strict=True):
        want = reference(source, variables)
        if not isinstance(got, Refused):
            assert (type(want), got) == (str, want), source
            rendered += 1
        elif not isinstance(want, Refused):
            lacking.append((source[:200], got))
    return rendered, lacking


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def tool_call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    tool(
        "weather",
        'The <b>weather</b> & "wind" in °C',
        city={"type": "string", "description": "L'endroit"},
        Unit={"type": "string", "description": "Scale", "enum": ["C", "F"], "default": "C"},
        days={"type": "array", "description": "Which", "items": {"type": "integer", "minimum": 0}},
    ),
    tool(
        "search",
        "搜索\n两行",
        query={"type": "object", "description": "What", "properties": {"text": {"type": "string"}}},
        cutoff={"type": "number", "description": "Least score", "nullable": True, "default": 1e-05},
    ),
]
ARGUMENTS = {"city": "Zürich <'\">", "days": [1, 2.5, None], "query": {"text": "a\nb", "exact": True}}


def conversations():
    system, question, answer = (
        turn("system", " Be brief.\n"),
        turn("user", "Hi"),
        turn("assistant", "Hello. "),
    )
    thought = turn("assistant", "<think>\nПодумаем 🤔\n</think>\n\nनमस्ते")
    reasoned = turn("assistant", "4", reasoning_content="2 + 2\n", thinking="2 + 2")
    first, second = tool_call(1, "weather", ARGUMENTS), tool_call(2, "search", {})
    results = [turn("tool", f'{{"t": {n}}}', name="weather", tool_call_id=f"call0000{n}") for n in (1, 2)]
    as_text = tool_call(1, "weather", json.dumps(ARGUMENTS))
    parts = [{"type": "image"}, {"type": "text", "text": "What is this? "}]
    one_call, two_calls = (turn("assistant", "", tool_calls=calls) for calls in ([first], [first, second]))
    no_prompt = {"add_generation_prompt": False}
    variants = [
        {"messages": [question]},
        {"messages": [system, question, answer], **no_prompt},
        {"messages": [turn("user", "\u3000你好\u00a0"), thought, turn("user", "مرحبا\r\n"), thought]},
        {"messages": [system, question, reasoned, question], "enable_thinking": False},
        {"messages": [question, reasoned], "enable_thinking": True, **no_prompt},
        {"messages": [system, question], "tools": TOOLS},
        {"messages": [question, one_call, results[0], answer], "tools": TOOLS},
        {
            "messages": [system, question, two_calls | {"content": "So:"}, *results],
            "tools": TOOLS,
            **no_prompt,
        },
        {"messages": [question, turn("assistant", None, tool_calls=[as_text]), results[0]], "tools": TOOLS},
        {"messages": [turn("user", parts), turn("assistant", parts[1:])]},
        {"messages": [answer, answer, system], **no_prompt},
    ]
    common = {"tools": None, "documents": None, "bos_token": "<s>", "eos_token": "</s>"}
    for variant in variants:
        yield common | {"add_generation_prompt": True} | variant


def real_template(name):
    return (REAL_TEMPLATES / f"{name}.jinja").read_text()


@pytest.mark.parametrize("part", range(4))
def test_real_templates_render_whatever_transformers_renders(part):
    paths = sorted(REAL_TEMPLATES.glob("*.jinja"))[part::4]
    cases = [(path.read_text(), variables) for path in paths for variables in conversations()]
    rendered, lacking = compare(cases)
    assert lacking == []
    assert rendered > 0.7 * len(cases) > 0


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "mistral"])
def test_long_conversations_fit_the_budget(name):
    many = [turn(role, f"Turn {number}") for number in range(1000) for role in ("user", "assistant")]
    large = [turn(role, PROSE.read_text() * 100) for role in ("user", "assistant")]
    common = next(conversations())
    cases = [(real_template(name), common | {"messages": messages}) for messages in (many, large)]
    assert compare(cases) == (2, [])


VARIABLES = {
    "s": " Héllo, wörld 😀\n",
    "n": 3,
    "x": -2.5,
    "z": None,
    "l": [3, 1, 2],
    "w": ["b", "A", "", "a"],
    "d": {"b": 1, "A": [True], "items": "own", "pop": 0},
    "m": [{"role": "user", "k": 2}, {"role": "tool"}, {"role": "User", "k": 1}],
}

# A capital stands for one of the rules under that letter: String, Number, List, Dict, Condition, Any value,
# Expression, Variable, Block, or the Gap inside a tag. The rules before None end the recursion.
GRAMMAR = {
    "S": [
        "s", "''", "'a'", "' a,b  c '", "'<&>'", '"it\'s"', r"'\n\t\x00é\\'", "'12'", "'-1.5e1'", "'role'",
        None,
        "(S + S)", "A ~ A", "(S * N)", "S[N:N]", "S[::N]", "S[N]", "S.strip()", "S.lstrip(S)", "S.rstrip(S)",
        "S.replace(S, S)", "S.replace(S, S, N)", "S.upper()", "S.capitalize()", "S.removeprefix(S)",
        "S.removesuffix(S)", "S.join(w)", "'{}{{{}'.format(A, A)", "(A|string)", "(A|trim)", "(A|lower)",
        "(A|title)", "(A|tojson)", "(A|tojson(indent=N))", "(A|tojson(C, sort_keys=C, separators=(S, S)))",
        "(L|join(S))", "(A|replace(A, A))", "(S|indent(N, C, C))", "(S|reverse)", "(A|safe)", "(A|e)",
        "(S if C else S)",
    ],
    "N": [
        "n", "0", "1", "2", "-1", "-3", "true", None,
        "x", "0.1", "(N + N)", "N - N", "N * N", "(N / N)", "(N // N)", "(N % N)", "(2 ** N)", "-N",
        "(A|length)", "(A|int)", "(A|float)", "(N|abs)", "S.find(S)", "S.count(S)", "(l|sum)",
    ],
    "L": [
        "l", "w", "m", "[]", None,
        "[A, A]", "(A,)", "(A, A)", "(L + L)", "(L * N)", "L[N:]", "L[N:N:N]", "range(N)", "range(N, N, N)",
        "S.split()", "S.split(S)", "S.split(none, N)", "S.rsplit(S, N)", "S.rsplit(maxsplit=N)",
        "S.splitlines()", "(A|list)", "(L|sort(C, C))", "(m|sort(attribute=S))", "(L|unique|list)",
        "(L|reverse|list)", "(L|select|list)", "(L|reject('eq', A)|list)", "(L|select('in', L))",
        "(L|map('string')|list)", "(D|dictsort)", "(D|items|list)", "(m|map(attribute='k', default=A)|list)",
        "(m|selectattr('k', 'defined')|list)", "(L|rejectattr(N)|list)", "(D.items()|list)",
        "(D.keys()|list)", "(D.values()|list)",
    ],
    "D": ["d", "m[0]", "{}", None, "{S: A, S: A}", "{A: A}", "dict(D, b=A)"],
    "C": [
        "true", "false", "V", None,
        "A == A", "A != A", "N < N <= N", "S > S", "L >= L", "A in L", "S not in S", "A in D", "not A",
        "(A and A)", "A or A", "(S.startswith(S))", "S.endswith((S, S))", "(N is odd)",
        "(N is divisibleby N)", "(A is sameas false)", "(A is defined)", "(A is none)", "(A is string)",
        "(A is mapping)", "(A is iterable)", "(A is sequence)", "(A is number)", "(A is integer)",
        "(A is callable)",
    ],
    "A": [
        "V", "z", "u", "S", "N", "L", None,
        "S", "N", "L", "D", "C", "L[N]", "A[A]", "D.b", "D.get(A)", "(L|first)", "(L|last)", "(L|max)",
        "(L|min)", "(A|default(A, C))", "(A if C)",
    ],
    "E": ["V", None, "S", "N", "L", "C", "A"],
    "V": ["n", "a", "b", None],
    "G": [" ", " ", "", "-", "+", None],
    "B": [
        "{{ V }}", "{{ V }}", "{% set V = N %}", "t", " ", "\n", "\n  ", "{#G c G#}", "{{- ns.v -}}", None,
        "BB", "BBB", "BBB", "{{ E }}", "{%G set V = A G%}", "{% set V, V = A, A %}",
        "{% set ns.v = ns.v ~ V %}", "{%G if C G%}B{%G endif G%}",
        "{% if V %}B{% elif C %}B{% else %}B{% endif %}", "{%G for V in L G%}BB{% endfor %}",
        "{% for V in l if ns.v|length < N or V %}B{{ loop.last }}{{ loop.previtem }}B{% else %}B{% endfor %}",
        "{% for V in l %}B{% if C %}{% break %}{% elif V %}{% continue %}{% endif %}B{% else %}B{% endfor %}",
        "{% for V, V in D|items %}{{ loop.revindex }}B{% endfor %}", "{% set V %}B{% endset %}", "{{ f(A) }}",
        "{% filter upper %}B{% endfilter %}", "{%G generation %}B{% endgeneration G%}",
        "{%G raw %}B{%G endraw G%}",
    ],
}  # fmt: skip


def expand(generator, text, depth):
    def choose(match):
        rules = GRAMMAR[match[0]]
        last = rules.index(None)
        ends = depth <= 0 or generator.random() < 0.15
        return expand(
            generator,
            generator.choice(rules[:last] if ends else rules[last + 1 :] or rules[:last]),
            depth - 1,
        )

    return re.sub("[SNLDCAEVGB]", choose, text)


@pytest.mark.parametrize(
    ("outline", "count"),
    [
        ("{{ E }}", 1200),
        ("{% set ns = namespace(v='') %}{% macro f(a, c=V) %}B{{ c }}{% endmacro %}BBB{{ V }}", 200),
    ],
    ids=["expressions", "statements"],
)
def test_random_templates_are_equal_or_refused(outline, count):
    generator = random.Random(0)
    cases = [(expand(generator, outline, generator.randint(2, 4)), VARIABLES) for _ in range(count)]
    rendered, lacking = compare(cases)
    assert rendered > 0.6 * count
    assert len(lacking) < 0.06 * count


# Each gives the text that transformers gives, or fails as it does there.
CORNERS = [
    "", "\n", "a\n\n", "a\r\nb\rc\r\n", "{", "{{", "a {", "{# c", "{#-#} a", "{{ 1 +}}", "{{-1}}", "{{+1}}",
    " \u00a0{% if 1 %}\n\n a\x1c{%- endif +%}\n.", "{{ 1 }}  {% if 1 %}x{% endif %}",
    "  {{ 1 }}\n  {# c #}\nb", "{% raw %}\n{{ a }}\n  {% endraw %}\nb", "{% raw -%} a {% endraw x %}",
    "{{ {'a': {'b': 1}} }}", "{{ '}}' '%}' }}", r"{{ '\101\x41\u00e9\U0001f600\q\8\a\0' }}",
    "{{ 'a\\\nb\r\nc' }}", r"{{ '\x4' }}", r"{{ '\U00110000' }}",
    "{{ 1.0, 1e15, 1e16, 1e-4, 1e-5, -0.0, 1.5e300, 0.1 + 0.2, 5e-324, 7 / 2, 123456789012345678.0 }}",
    "{{ -7 // 2, -7 % 2, 7 % -2, 2 ** 3 ** 2, true + true, -true, 0 ** 0, 1 + 2 * 3 ~ 4 is string }}",
    "{{ 1 // 0 }}", "{{ 9223372036854775807, -9223372036854775807 - 1 }}", "{{ [[1, 2]].0.1 }}",
    "{{ -n|abs }}", "{{ 1, }}{{ () }}",
    r"""{{ ["'", '"', '\'"', '\x7f\xa0\xad\u200b\U000e0001é'], u, {1: 2, 1.0: 3, true: 4, none: ()} }}""",
    r"{{ '\x7f\x1f\b/é😀'|tojson }}{{ '\x7fé😀'|tojson(true) }}",
    r"{{ {1: [], none: {}, 1.5: ()}|tojson(indent='\t') }}",
    "{{ u|tojson }}", "{{ d.keys()|tojson }}", "{{ {1: 1, 'a': 2}|tojson(sort_keys=true) }}",
    "{{ l|tojson(indent=0) }}",
    "{{ d['items'], d.items is mapping, d.items.type, d.pop, d['pop'], d['get'] is defined, d._x }}",
    "{{ l.append(1) }}", "{{ d.update(a=1) }}", "{% set d.a = 1 %}", "{{ u.a }}", "{{ u[0] }}", "{{ u() }}",
    "{{ u + 1 }}",
    "{{ z.a, z[0], n.a, l[9], l['a'], s[-2], s[1:3], s[::-1], l[true], d[[]], u == u, 1 in u, u|length }}",
    "{{ z|length }}", "{{ 1 in s }}", "{{ [] in d }}", "{{ s.split('') }}", "{{ l[::0] }}", "{{ u|int }}",
    "{{ z < 1 }}", "{{ '<' + '<'|safe + '\"' }}", "{{ '<'|safe ~ '<' + '<' }}",
    "{{ 'y' if []|select else 'n' }}", "{{ l|select|length }}", "{{ l|select|last }}",
    "{{ z|map('upper')|list }}", "{{ []|select|map()|list }}",
    "{{ ['+1', ' 2 ', '1.9', '1e2', '.5', '5.', '0x1', '', '+-1', '- 1', 'e', z, []]|map('int', 7)|list }}",
    "{{ d|dictsort(true, reverse=true) }}", "{{ d.items()|sort|first }}",
    "{{ m|join(',', attribute='role.0') }}", "{{ 'a\n\nb\r\nc\u2028d\n'|indent(2) }}",
    "{{ 'ǆ éA'|capitalize }}{{ 'a-b (c)d'|title }}{{ 'ẞß'|lower }}", "{{ 1|nope }}",
    "{% if 0 %}{{ 1|nope is nope }}{% endif %}{{ 1|nope if 0 }}", "{{ 1|trim(1, 2) }}",
    "{{ s.strip(chars='a') }}", "{% if 0 %}{% for a in l %}{{ a|nope }}{% endfor %}{% endif %}",
    "{{ n is defined if 1 else 2 }}", "{{ dict(a=1, a=2) }}",
    "{% for a in l %}{{ n }}{% endfor %}{% set n = 1 %}",
    "{% for a in l %}{{ n }}{% set n = a %}{% endfor %}{{ n }}",
    "{% for a in l %}{{ n }}{% endfor %}{% if 1 %}{% set n = 1 %}{% endif %}", "{% for a in z %}{% endfor %}",
    "{% for a in l %}{% break %}{% else %}else{% endfor %}", "{% break %}",
    "{% for a, in [[1]] %}{% endfor %}",
    "{% for a, b in [[1, 2], 'xy'] if a %}{{ loop.previtem, loop.nextitem, loop.length }}{% endfor %}",
    "{% for a in l %}{% for b in w if loop.first %}{{ loop.index }}"
    "{% else %}{{ loop.index }}{% endfor %}{% endfor %}",
    "{% set ns = namespace(go=1) %}{% for a in l if ns.go %}{% set ns.go = 0 %}{{ a }}{% endfor %}",
    "{% set ns = namespace() %}{% set ns.me = [ns] %}{{ ns.me[0].me[0] == ns }}", "{% set a, b = l %}",
    "{% set a = 'x' * 300 + 'a' %}{% set b = a + 'b' %}{% set c = a + 'c' %}{{ b[-2:], c[-2:], a[-1] }}",
    "{% set a = l * 9 + [0] %}{% set b = a + [1] %}{% set c = a + [2] %}{{ b[-2:], c[-2:] }}",
    "{% macro f(k) %}{% for a in range(k) %}{{ f(a), loop.index, k }}{% endfor %}{% endmacro %}{{ f(3) }}",
    "{% macro f(a=b, b=2) %}{{ a, b, c }}{% endmacro %}{{ f() }}{% set c = 1 %}{{ f(b=3) }}{{ f(u, u) }}",
    "{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}", "{% macro f(a) %}{% endmacro %}{{ f(1, a=2) }}",
    "{{ dict(d, c=1, **{'b': 2, 'é': 3}) }}", "{{ dict(b=1, **d) }}", "{{ dict(**{1: 2}) }}",
    "{{ dict(**d, a=1) }}", "{% if z %}{{ {[]: 1}|items }}{% endif %}", "{{ m|sort(attribute='u') }}",
    "{{ m|sort(attribute='k') }}", "{% macro f(a, a) %}{% endmacro %}",
    "{{ f() }}{% macro f() %}{% endmacro %}", "{% if 1 %}", "{% endif %}",
    "{% set a | trim | upper %} a {% endset %}{{ a }}", "{% filter length %}a{% endfilter %}",
    "{{ strftime_now('%d %b %Y, %A %-d %B %y %H:%M:%S %I%p %j %% é') }}", "{{ range(100000)|length }}",
    "{{ range(100001) }}",
]  # fmt: skip


def test_corners_are_as_in_transformers():
    assert compare([(source, VARIABLES) for source in CORNERS])[1] == []


def test_every_member_of_a_python_value_is_known_or_refused():
    names = {name for kind in (str, int, float, list, dict, range) for name in dir(kind) if "__" not in name}
    owners = ["s", "n", "x", "z", "l", "(1,)", "d", "true", "range(1)"]
    source = "{{{{ {}[name] is defined }}}}".format
    compare([(source(owner), VARIABLES | {"name": name}) for owner in owners for name in sorted(names)])


def test_characters_have_pythons_classes_and_cases():
    letters = [chr(code) for code in range(sys.maxunicode)]
    assigned = [
        letter for letter in letters[:0x20000] if unicodedata.category(letter) not in ("Cn", "Cs", "Co")
    ]
    source = "{{ [text] }}{{ text.split()|length }} {{ text.splitlines()|length }}"
    assert compare([(source, {"text": "".join(assigned)})]) == (1, [])

    cased = [letter for letter in assigned if letter.upper() != letter or letter.lower() != letter]
    source = "{{ text|upper }}{{ text|lower }}{{ text|capitalize }}"
    rendered, _ = compare([(source, {"text": letter}) for letter in cased])
    assert rendered > 0.95 * len(cased)


LACKING = [
    "{% include 'a' %}", "{% call f() %}{% endcall %}", "{% with a = 1 %}{% endwith %}", "{{ x|round }}",
    "{{ s is lower }}", "{% for a in l recursive %}{% endfor %}", "{% for a in l %}{{ loop }}{% endfor %}",
    "{{ s.title() }}", "{{ '%s' % 1 }}", "{% for a in l %}{% macro f() %}{% endmacro %}{% endfor %}",
    "{% macro f() %}{{ varargs }}{% endmacro %}", "{{ range(*l) }}", "{{ l|select }}", "{{ d.items }}",
    "{% set g = l|select %}{{ g|list }}{{ g|list }}", "{{ 0x10 }}", "{{ 'ß'|upper }}", "{{ 'ΑΣ'|lower }}",
    "{{ '1_0'|int }}", "{{ 1e308 * 10 }}", "{{ s.__class__ }}", r"{{ '\ud800' }}",
    "{{ 9223372036854775807 + 1 }}", "{{ 9223372036854775808 }}", "{{ 2 ** 64 }}",
    "{{ -(-9223372036854775807 - 1) }}", "{{ (-9223372036854775807 - 1) // -1 }}", "{{ 1e19|int }}",
    "{{ strftime_now('%Z') }}",
]  # fmt: skip


def test_what_zrun_lacks_is_refused_with_its_line():
    answers = render_all([("{# 1\n2 #}\n" + source, VARIABLES) for source in LACKING])
    for source, answer in zip(LACKING, answers, strict=True):
        assert answer.startswith("template:3: zrun does not support "), source


def repeatedly(first, step, last="", times=200):
    loop = f"{{% for i in range({times}) %}}{{% set ns.v = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(v={first}) %}}{loop}{last}"


LIMITS = [
    ("a" * (256 * 1024 + 1), "larger than 256"),
    ("{{ " + "(" * 9999 + ")" * 9999 + " }}", "nested more than 48"),
    ("{{ " + "not " * 9999 + "1 }}", "nested more than 48"),
    ("{{ " + "-" * 9999 + "1 }}", "nested more than 48"),
    ("{% set " + "(" * 9999 + ")" * 9999 + " = 1 %}", "nested more than 48"),
    ("{% if 1 %}" * 9999, "nested more than 48"),
    ("{% for a in l %}" * 16 + "{% endfor %}" * 16, "nested more than 16"),
    ("{{ 1" + " + 1" * 9999 + " }}", "more than 100 operations"),
    ("{{ a" + ".a" * 9999 + " }}", "more than 100 operations"),
    ("{{ dict(" + "1, " * 256 + ") }}", "more than 255 arguments"),
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "macros are nested more than 100"),
    ("{% macro f() %}{{ f()" + "|trim" * 90 + " }}{% endmacro %}{{ f() }}", "nested more than 1000"),
    ("{{ 'a'|map(" + "'map', " * 200 + "'list') }}", "values are nested more than 100"),
    *(
        (repeatedly("()", "(ns.v,)", f"{{{{ {use} }}}}"), "values are nested more than 100")
        for use in ("ns.v", "ns.v|tojson", "ns.v == ns.v", "ns.v < ns.v", "{ns.v: 1}")
    ),
    (repeatedly("[]", "[ns.v, ns.v]", "{{ ns.v == ns.v }}", times=60), "steps"),
    (repeatedly("'a'", "ns.v + ns.v"), "rendering makes more than"),
    (repeatedly("[1]", "ns.v + ns.v"), "rendering makes more than"),
    ("{{ 'ab' * 9223372036854775807 }}", "rendering"),
    ("{{ [1] * 99999999 }}", "rendering makes more than"),
    ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
    ("{{ 'a' * 99999 + 'b' in 'a' * 999999 }}", "steps"),
    ("{{ range(100001) }}", "more than 100,000"),
]


def test_limits_stop_a_runaway_template():
    for (source, message), answer in zip(
        LIMITS, render_all([(source, {}) for source, _ in LIMITS]), strict=True
    ):
        assert isinstance(answer, Refused), source[:100]
        assert message in answer, source[:100]


def test_adding_to_a_text_or_a_list_again_and_again_is_cheap():
    assert render(repeatedly("''", "ns.v ~ 'abcdefgh'", "{{ ns.v|length }}", times=50000)) == "400000"
    assert render(repeatedly("[]", "ns.v + [i]", "{{ ns.v[-1] }}", times=50000)) == "49999"


@pytest.mark.parametrize("number", [2**63, 10**30])
def test_a_number_that_json_cannot_carry_is_refused(number):
    assert render("\n{{ a }}", a=[number]).startswith("template:2: in 'a', the number ")


def test_raise_exception_gives_its_message_printable():
    answer = render("\n\n{{ raise_exception('No ' ~ role) }}", role="x\n\x1b[2J")
    assert answer == 'template:3: the template says "No x\\n\\u001b[2J"; change the data to suit it'


def test_the_clock_is_local_unless_it_is_fixed(monkeypatch):
    source = "{{ strftime_now('%H') }}"
    monkeypatch.setenv("TZ", "EAST-5")
    assert render(source) == "21"
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "soon")
    assert "SOURCE_DATE_EPOCH is 'soon'" in render(source)
    monkeypatch.delenv("SOURCE_DATE_EPOCH")
    before, hour, after = time.gmtime(), int(render(source)), time.gmtime()
    assert (hour - 5) % 24 in (before.tm_hour, after.tm_hour)
