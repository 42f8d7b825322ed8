"""The stated limits on inventories, templates, playbooks and owners."""

import pytest

from remedis.core.documents import parse_yaml
from remedis.core.errors import UsageError
from remedis.inventory import groups
from remedis.inventory.fleet import Fleet
from remedis.inventory.templating import Definition, Variables, definitions
from remedis.operations.diagnose.bigkeys.owners import open_owners
from remedis.playbook.loader import Loader
from remedis.playbook.rendering import items_of


@pytest.mark.parametrize(
    "template",
    [
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' * 10 ** 10 }}",
        "{{ 10 ** 10 * [1] }}",
        "{{ [1] | slice(10 ** 10) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(x='x') %}{% for a in range(99) %}{% set n.x = n.x ~ n.x %}{% endfor %}",
        "{% set n = namespace(x=3) %}{% for a in range(99) %}{% set n.x = n.x * n.x %}{% endfor %}",
        "{{ text40 }}",
    ],
)
def test_a_costly_template_is_refused(template):
    defined = {f"text{n}": Definition(f"{{{{ text{n - 1} }}}}" * 2, "there") for n in range(1, 41)}
    variables = Variables(defined, {"text0": "x" * 1000})
    with pytest.raises(UsageError, match="here: this value takes more than the limit of 2,000,000 steps"):
        variables.render(template, "here")
    assert len(variables.render("{{ range(99999) | map('string') | list }}", "here")) == 99999


def test_a_list_of_constants_is_not_copied_for_each_use(tmp_path):
    variables = Variables(definitions(parse_yaml("names: [a, 1]", tmp_path)), {})
    assert variables["names"] is variables["names"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"a: &a {'x' * 3200}\nb: &b [{'*a, ' * 200}]\nc: [{'*b, ' * 200}]", "with aliases expanded"),
        ("- 1\n" * 2_000_001, "more lines and commas than"),
    ],
    ids=["long text", "many lines"],
)
def test_yaml_that_is_too_large_is_refused(tmp_path, text, said):
    with pytest.raises(UsageError, match=said):
        parse_yaml(text, tmp_path)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a x=" + "y" * 100_000, "limit of 100,000 characters"),
        ("a" * 256, "limit of 255 characters"),
        ("db[1:99] " + " ".join(f"v{n}=1" for n in range(11)), "limit of 1,000 host variables"),
        ("[g0]\na\n" + "".join(f"[g{n + 1}:children]\ng{n}\n" for n in range(50)), "limit of 1,000 members"),
        ("[g0]\na\n" + "".join(f"[g{n + 1}:children]\ng{n}\n" for n in range(64)), "limit of 64 levels"),
    ],
    ids=["line", "name", "variables", "members", "levels"],
)
def test_an_inventory_that_is_too_large_is_refused(tmp_path, monkeypatch, text, said):
    monkeypatch.setattr(groups, "MAX_VALUES", 1000)
    monkeypatch.setattr(groups, "MAX_MEMBERSHIPS", 1000)
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(UsageError, match=said):
        Fleet(tmp_path / "hosts", [])


def test_a_loop_takes_10_000_items_and_no_more(tmp_path):
    (tmp_path / "book.yml").write_text("- {hosts: all, tasks: [{hosts: , loop: '{{ range(n) }}'}]}")
    (step,) = Loader().playbook(tmp_path / "book.yml")[0].items
    assert len(items_of(step, Variables({}, {"n": 10_000}))) == 10_000
    with pytest.raises(UsageError, match="at most 10,000 items"):
        items_of(step, Variables({}, {"n": 10_001}))


@pytest.mark.parametrize(
    ("text", "said"),
    [("".join(f"k{n}:* a\n" for n in range(10_001)), "10,000 patterns"), ("k:* " + "a" * 1000, "1,000 characters")],
    ids=["patterns", "line"],
)
def test_an_owners_file_that_is_too_large_is_refused(tmp_path, text, said):
    (tmp_path / "owners").write_text(text)
    with pytest.raises(UsageError, match=said), open_owners(tmp_path / "owners"):
        pass
