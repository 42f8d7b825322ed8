"""Each filter and test that remedis takes from Ansible, with ansible-core as the oracle."""

from itertools import product

import pytest

from remedis.inventory.filters import FILTERS, TESTS
from remedis.inventory.templating import Variables

TEXTS = ["''", "'a'", "'Ab c,d'", "'caf\u00e9'", "'7'", "7", "1.5"]
LISTS = ["[]", "[2]", "[1, 1, 2]", "['a', 'A', 'a']", "[[1], [1], {'a': 1}]", "'ab'", "{'a': 1}"]
MAPPINGS = ["{}", "{'a': 1}", "{'b': 'caf\u00e9', 'a': {'x': [1]}}", "{'a': {'x': [2], 'y': none}}"]
SIZES = ["'4G'", "'4g'", "'1.5 KB'", "'.5M'", "'2T'", "'1 gigabyte'", "'10B'", "'7'", "1024", "2.5"]
RESULTS = ["{'changed': true}", "{'changed': false, 'failed': true}", "{'changed': 0, 'skipped': 1, 'failed': 0}"]
PATTERNS = ["'a'", "'^c'", "'a', ignorecase=true", "'^b', multiline=true", "'.', true"]
# For each name: the values that it is given, and its arguments.
CASES = {
    "b64decode": (["''", "'YQ=='", "'Y2Fmw6k='"], ["", "encoding='latin-1'"]),
    "b64encode": (TEXTS, ["", "encoding='utf-16-le'"]),
    "bool": (["true", "false", "1", "0", "'Yes'", "'off'", "'TRUE'", "'0'"], [""]),
    "combine": (MAPPINGS, ["", "none", "[{'a': 2}, none, {'c': 3}]", *MAPPINGS, f"{MAPPINGS[3]}, recursive=true"]),
    "dict2items": (MAPPINGS, ["", "key_name='name', value_name='size'"]),
    "difference": (LISTS, LISTS[:4]),
    "from_json": (["'1'", "'null'", "'{\"a\": [1.5, true]}'"], [""]),
    "human_readable": (["0", "1", "1023", "1536", "2 ** 30", "10 ** 13", "0.5"], ["", "true", "unit='m'", "unit='B'"]),
    "human_to_bytes": (SIZES, ["", "default_unit='M'"]),
    "mandatory": ([*TEXTS, "none"], ["", "msg='x'"]),
    "regex_replace": (TEXTS, ["'a'", r"'(\w)', '<\1>'", "'a', 'x', ignorecase=true", "'.', replacement='x', count=1"]),
    "split": (TEXTS[:5], ["", "','", "' ', 1", "sep=' ', maxsplit=0"]),
    "ternary": (["true", "0", "''", "'no'", "none", "[]"], ["1, 2", "1, 2, 3", "true_val=1, false_val=2"]),
    "to_json": ([*TEXTS, *LISTS, *MAPPINGS, "none"], ["", "indent=1, sort_keys=true", "ensure_ascii=false"]),
    "match": ([*TEXTS, "'a\nb'"], PATTERNS),
    "search": ([*TEXTS, "'a\nb'"], PATTERNS),
    **dict.fromkeys(["changed", "failed", "skipped", "succeeded", "success"], (RESULTS, [""])),
    # Jinja2's own, of which Ansible has its own version.
    "default": (["absent", "none", "''", "0"], ["1", "1, true"]),
    "unique": (LISTS[:4], ["", "case_sensitive=true"]),
    "groupby": (["[{'a': 'x'}, {'a': 'y'}, {'a': 'x'}]"], ["'a'"]),
    "map": (["['1K', '2M']"], ["'human_to_bytes'", "'lower'"]),
    "select": (LISTS[:4], ["", "'match', 'a'"]),
}


@pytest.mark.parametrize("name", sorted({*FILTERS, *TESTS, *CASES}))
def test_it_gives_what_ansible_s_does(ansible_core, name):
    from ansible.template import Templar, trust_as_template

    for value, arguments in product(*CASES[name]):
        template = f"{{{{ ({value}) {'is' if name in TESTS else '|'} {name}({arguments}) }}}}"
        ours, theirs = Variables({}, {}).render(template, "here"), Templar().template(trust_as_template(template))
        if name == "difference":  # Ansible's order is that of a set
            ours, theirs = sorted(ours, key=repr), sorted(theirs, key=repr)
        if name == "groupby":
            theirs = [list(group) for group in theirs]
        assert ours == theirs, template
