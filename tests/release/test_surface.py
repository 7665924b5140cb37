"""The public names, signatures, flags, config keys and --json keys may only grow."""

from tests.release import surface


def test_nothing_is_lost_and_every_addition_is_recorded(tmp_path):
    released, current = surface.released(), surface.current(tmp_path)
    lost, added = sorted(released - current), sorted(current - released)

    assert not lost, "Released programs lean on these."
    assert not added, "Make these private, or record them with python -m tests.release.surface."
