"""Trying seeds, and shrinking a case that fails."""

import pprint
import traceback


def complaint_about(bench, case):
    """Return what goes wrong with the case, or an empty text."""
    try:
        bench.check(case)
    except AssertionError as failure:
        return str(failure) or traceback.format_exc(-2)
    except Exception:
        return traceback.format_exc(-4)
    return ""


def shrink(bench, case, complaint):
    """Leave out each item without which the case still fails. Return the smaller case, and what goes wrong with it."""
    for position in reversed(range(bench.fixed_items, len(case))):
        smaller = case[:position] + case[position + 1 :]
        if found := complaint_about(bench, smaller):
            case, complaint = smaller, found
    return case, complaint


def try_seed(generator, bench, seed, *, shrinking=True):
    """Return the report of a failure, with the case in the form that a test takes, or an empty text."""
    case = generator.generate(seed)
    if not (complaint := complaint_about(bench, case)):
        return ""
    if shrinking:
        case, complaint = shrink(bench, case, complaint)
    return f"seed {seed} fails:\n{pprint.pformat(case, width=116, sort_dicts=False)}\n{complaint}\n"
