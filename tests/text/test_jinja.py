"""The language itself, against Jinja as transformers configures it."""

import random

import jinja2
import pytest
from text_support import StraitError
from transformers.utils.chat_template_utils import _compile_jinja_template

VARIABLES = {
    "text": " \u3000Héllo, wörld 中\x1c\n",
    "numbers": [3, 1, 2, 1],
    "people": [{"name": "bo", "age": 7, "pet": {"kind": "cat"}}, {"name": "Al", "age": 9}],
    "data": {
        "z": [1.0, 1e16, 1e-5, -0.0, 123456.789, 2**62, True, None],
        "a": {"quote": 'it\'s "<b>" & \\ \t\x00\x7f\xa0é😀', "plain": "it's", "none": {}, "l": []},
        "items": 1,
    },
    "wide": {f"k{n}": n for n in range(40)},
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 7 / 2, 4 / 2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2
1.5 + 1, 7.5 // 2, -7.5 % 2, 1e3, 1.5e-7, true + 1, +3, -3 | abs, -numbers[0]
1 ~ 'a' ~ none ~ missing ~ 2.0, 'a' 'b' + "c", 'ab' * 3, 2 * [1], 'a' * -1, [1] + [2], (1,), ()
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 'a' <= 'b', [1, 2] < [1, 3], (1, 2) == [1, 2], missing == missing
0 or 'x', 1 and '', not 1 == 2, not missing, none or missing, 'a' if 0, 1 if 0 else 2 if 0 else 3
'é' in text, 5 not in numbers, 'z' in data, 'a' in missing, data == data, {'a': 1} != {'a': 2}
'\n\t\\\'\"\x41\u00e9\U0001F600\101', "}}", '{%', {'a': {'b': 1}}, {1: 2, 'k': none,}[1]
text[2], text[-3], text[99], text[2:7], text[::-1], text[-4:], text[5:2], text[1::3], text[:]
numbers[-1], numbers[9], numbers[1:], numbers[::-2], numbers[-99:99], numbers.0, numbers[3:0:-1]
people[0].pet.kind, people[1].pet, none.x, data['items'], data.items is callable
wide.k39, wide.k40
text.strip(), text.lstrip(), text.rstrip('\n\x1c中'), text | trim, 'xxaxx' | trim('x'), none | trim
text.split(), text.split(None, 1), 'a,b,,c'.split(','), 'a,b,c'.split(',', 1)
'a,b,c'.rsplit(',', 1)
'a\r\nb\n\nc\n'.splitlines(), ''.split(','), '-'.join(['a', 'b']), text.count('l'), text.find('w')
text.upper(), text.lower(), 'hELLO wORLD'.title(), 'hELLO' | capitalize, 'ab cd' | title
text.startswith(' '), text.endswith(('x', '\n')), 'ab'.removeprefix('a'), 'ab'.removesuffix('a')
text.replace('l', 'L'), text | replace('l', '', 2), text.rfind('l'), text.find('?')
'{} {{and}} {}'.format(1, 'b'), '{1}{0}{x}'.format('a', 'b', x=[1])
data.keys() | list, data.values() | list, data.items() | list, data | items | list
missing | items | list
data.get('z'), data.get('no'), data.get('no', 1), dict(a=1), dict(people[1], age=1)
data, data | string, data | tojson, data | tojson(indent=2), data | tojson(ensure_ascii=true)
data | tojson(sort_keys=true, separators=(',', ':')), {1: (2, 3), none: 1} | tojson(indent='\t')
text | length, data | length, missing | length, numbers | first, numbers | last, [] | first
numbers | sort, numbers | sort(reverse=true), people | sort(attribute='name'), data | dictsort
numbers | unique | list, numbers | min, numbers | max, numbers | sum, people | sum(attribute='age')
numbers | reverse | list, text | reverse, text | list, numbers | join, people | join(', ', 'name')
people | map(attribute='name') | map('upper') | list
people | map(attribute='pet', default=0) | list
people | selectattr('pet') | list, people | rejectattr('age', 'equalto', 7) | list
none | select | list
numbers | select('odd') | list, numbers | reject('in', [1]) | list, numbers | select('>', 1) | list
people[:1] | map(attribute='pet.kind') | list, people | selectattr('pet', 'defined') | list
missing | default('d'), none | default('d'), '' | default('d', true), missing | d
'12' | int, ' 1.9 ' | int, 'x' | int, 'x' | int(5), 2.7 | int, '1.5' | float, 2 | float, none | int
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('>', blank=true)
range(3) | list, range(1, 9, 3) | list, range(3, -1, -1) | list, range(0) | list
strftime_now is defined, strftime_now('%Y') | length, strftime_now('at 100%%')
4 is divisibleby 2, 3 is even, 1 is not sameas true, 1 is in numbers, 2 is ge(2), 1 is ne 1
""".strip().splitlines()

STATEMENTS = [
    "{% for x in numbers %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem, loop.nextitem }}{% endfor %}",
    "{% for x in numbers if x > 1 %}{{ x }}/{{ loop.length }} {% else %}no{% endfor %}",
    "{% for x in missing %}a{% else %}empty{% endfor %}{% for k in data %}{{ k }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a }}{{ b }}{{ c }}{% endfor %}{{ a }}",
    "{% for x in numbers %}{% for y in numbers %}{% if y == 1 %}{% continue %}{% elif y == 2 %}"
    "{% break %}{% else %}{{ y }}{% endif %}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set n = 0 %}{% for x in numbers %}{% set n = n + x %}{{ n }}{% endfor %}{{ n }}",
    "{% set ns = namespace(n=0) %}{% for x in numbers %}{% set ns.n = ns.n + x %}{% endfor %}"
    "{{ ns.n }}",
    "{% if true %}{% set a, b = 1, 2 %}{% endif %}{% set c %}<{{ b }}>{% endset %}"
    "{{ a }}{{ c * 2 }}",
    "{% macro m(a, b=a + 1, c=none) %}{{ a }}{{ b }}{{ c }}{{ g }}{{ x }}{% endmacro %}"
    "{% set g = 'G' %}{% for x in [5] %}{{ m(1) }}{{ m(1, c=3) | lower }}{% endfor %}",
    "{% macro down(n) %}{{ n }}{{ down(n - 1) if n }}{% endmacro %}{{ down(50) }}",
    "{% for x in [1] %}{% macro m() %}{{ x }}{% endmacro %}{{ m() }}{% endfor %}",
    "a\n  {% generation %}\n{% set x = 1 %}b{% endgeneration %}\n{{ x }}",
    "{% for v in [missing, none, true, false, 0, 1.0, '', [], (), {}] %}{{ v is defined, v is none,"
    " v is string, v is mapping, v is iterable, v is sequence, v is number, v is integer,"
    " v is float, v is boolean, v is true, v is false, v is undefined, not v }}{% endfor %}",
]


def render(driver, source):
    driver("set_template", source)
    return driver("render", messages=[], variables=VARIABLES)


@pytest.mark.parametrize("source", ["{{ " + line + " }}" for line in EXPRESSIONS] + STATEMENTS)
def test_same_output(driver, source):
    assert render(driver, source) == _compile_jinja_template(source).render(VARIABLES)


def test_same_whitespace_around_tags(driver):
    rng = random.Random(0)
    texts = ["", "", " ", "\t", "\n", "\r\n", "\r", "\n  ", "\u3000", "x", " x ", "{ ", "}"]
    tags = [("{%", " set a = 1 ", "%}"), ("{{", " 'v' ", "}}"), ("{#", " note\n", "#}")]
    for _ in range(500):
        source = rng.choice(texts)
        for opening, inside, closing in rng.choices(tags, k=3):
            last_sign = rng.choice(["", "", "-"] + ["+"] * (closing != "}}"))
            source += opening + rng.choice(["", "", "-", "+"]) + inside + last_sign + closing
            source += "".join(rng.choices(texts, k=2))
        assert render(driver, source) == _compile_jinja_template(source).render(), repr(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a\n\n{% if x %}", "line 3 .*expected endif"),
        ("{{ 1 +", "tag is not closed"),
        ("{{ 'a }}", "string is not closed"),
        ("{# a", "comment is not closed"),
        ("{{ 1 2 }}", "expected }}"),
        ("{% endfor %}", '"endfor" is misplaced'),
        ("\n{{ missing.name }}", 'line 2 .*"name" of an undefined value'),
        ("{{ 'a' + 1 }}", "cannot apply"),
        ("{{ 1 // 0 }}", "division by zero"),
        ("{{ 1 | nothing }}", 'filter "nothing"'),
        ("{{ numbers.append(1) }}", '"append"'),
        ("{% for x in none %}{% endfor %}", "loop over, not none"),
        ("{% macro m() %}{% endmacro %}{{ m(1) }}", "does not take"),
        ("{{ raise_exception('two\\nlines') }}", "refuses this conversation: two lines"),
        ("{{ range(100001) }}", "range passes the limit"),
    ],
)
def test_same_failures(driver, source, message):
    with pytest.raises((jinja2.TemplateError, TypeError, ArithmeticError)):
        _compile_jinja_template(source).render(VARIABLES)
    with pytest.raises(StraitError, match=message):
        render(driver, source)


def repeatedly(statement):
    return "{% set ns = namespace(x='a') %}{% for _ in range(999) %}" + statement + "{% endfor %}"


LIMITS = {
    "brackets": ("{{ " + "(" * 9999 + " }}", "nests deeper"),
    "chain": ("{{ 1" + " + 1" * 9999 + " }}", "nests deeper"),
    "blocks": ("{% if 1 %}" * 9999, "nests deeper"),
    "comparisons": ("{{ " + "1 < (" * 40 + "1" + ") < 1" * 40 + " }}", "nest too deeply"),
    "source": ("a" * (2**20 + 1), "larger than 1 MiB"),
    "recursion": ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recurses deeper"),
    "text": ("{{ 'a' * 2 ** 60 }}", "32 MiB"),
    "output": (repeatedly("{{ 'a' * 2 ** 20 }}"), "32 MiB"),
    "list": ("{{ [0] * 2 ** 60 }}", "list passes the limit"),
    "integer": ("{{ 2 ** 64 }}", "64 bits"),
    "values": (repeatedly("{% set ns.x = [ns.x] %}"), "nest deeper"),
    "sharing": (repeatedly("{% set ns.x = [ns.x, ns.x] %}"), "128 MiB"),
    "map": ("{{ (['a'] * 9999) | map('indent', 2 ** 24, true) | list }}", "128 MiB"),
    "cycle": (repeatedly("{% set ns.x = ns %}"), "namespace cannot"),
    "work": (repeatedly("{% set x = range(99999) %}"), "limit on work"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_limits(driver, name):
    source, message = LIMITS[name]
    with pytest.raises(StraitError, match=message):
        render(driver, source)


def test_a_damaged_template_renders_or_gets_an_error(driver):
    rng = random.Random(1)
    outcomes = set()
    for source in rng.choices(["{{ " + line + " }}" for line in EXPRESSIONS] + STATEMENTS, k=3000):
        at = rng.randrange(len(source))
        source = source[:at] + rng.choice(["", *"(),.:|'-0é"]) + source[at + rng.randrange(4) :]
        try:
            outcomes.add(type(render(driver, source)))
        except StraitError:
            outcomes.add(StraitError)
    assert outcomes == {str, StraitError}
