"""TTLs that the application has changed on targets. Values are compared by fingerprint, which does not show these."""

from collections.abc import Sequence

from remedis.operations.data.split.comparer import FieldComparer, FieldState
from remedis.toolkit.keys.transfer.whole_key import outlives


def with_changed_ttl(comparer: FieldComparer, states: Sequence[FieldState]) -> dict[bytes, int | None]:
    """Return, by field, the expiry time of each target whose TTL is not the one remedis gave it. None is no TTL."""
    written = [(state, state.row.expires_at) for state in states if state.row and state.held is not None]
    expiries = comparer.targets.expiries_at([state.cell.place for state, _ in written])
    return {
        state.name: actual
        for (state, given), actual in zip(written, expiries, strict=True)
        if outlives(actual, given) or outlives(given, actual)
    }


def expiring_early(comparer: FieldComparer, states: Sequence[FieldState]) -> list[FieldState]:
    """Return the states whose targets hold their fields' values, but expire before those fields."""
    equal = [state for state in states if state.matches]
    expiries = comparer.targets.expiries_at([state.cell.place for state in equal])
    return [state for state, at in zip(equal, expiries, strict=True) if outlives(state.cell.expires_at, at)]
