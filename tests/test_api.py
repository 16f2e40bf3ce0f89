import pytest

from tests import api


def test_what_was_public_still_is_and_what_is_public_is_recorded():
    recorded, current = api.RECORD.read_text().splitlines(), api.promises()
    assert api.broken(recorded, api.promises(inherited=True)) == []
    assert current == recorded, "Run python -m tests.api"


def test_the_reference_is_up_to_date():
    assert api.PAGE.read_text() == api.page(), "Run python -m tests.api"


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        ("f(a, b=, *, c=, d=)", True),
        ("f(a=, b=, c=)", True),
        ("g(a, b=, *, c=)", False),
        ("f(a, b=)", False),
        ("f(a, b, *, c=)", False),
        ("f(a, d=, b=, *, c=)", False),
        ("f(a, *, b=, c=)", False),
        ("f(a, b=, *, c=, d)", False),
    ],
)
def test_a_change_is_a_break_if_an_old_call_would_fail(now, holds):
    assert (not api.broken(["f(a, b=, *, c=)"], [now])) == holds
