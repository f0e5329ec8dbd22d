import hashlib
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from trickbag.data.split import hold_out


def digests_of(numbers):
    return [hashlib.sha256(str(number).encode()).digest()[:16] for number in numbers]


def held_counts(labels, groups=None, fraction=0.2):
    held = hold_out(labels, digests_of(range(len(labels))), groups or [None] * len(labels), fraction)
    return Counter(label for label, is_held in zip(labels, held, strict=True) if is_held)


def test_each_class_gives_its_share():
    assert held_counts(["a"] * 500 + ["b"] * 10 + ["c"] * 2 + ["d"]) == {"a": 100, "b": 2, "c": 1}
    assert held_counts(["a"] * 3, fraction=0.99) == {"a": 2}


def test_the_lowest_digests_are_held_out():
    digests = [bytes([number]) * 16 for number in (9, 2, 7, 1, 5)]
    assert hold_out(["a"] * 5, digests, [None] * 5, 0.4) == [False, True, False, True, False]


def test_added_files_move_few_others():
    before, after = (hold_out(["a"] * n, digests_of(range(n)), [None] * n, 0.2) for n in (1000, 1010))
    assert sum(old != new for old, new in zip(before, after, strict=False)) <= 10


def test_the_nearest_group_is_chosen():
    groups = ["x"] * 39 + ["y"] * 21 + ["z"] * 40
    assert held_counts(["a"] * 100, groups) == {"a": 21}


def test_groups_across_classes_come_near_the_fraction():
    rows = [(label, f"p{n}") for n in range(100) for label in "a" * (1 + n % 7) + "b" * (n % 3)]
    counts = held_counts([label for label, _ in rows], [group for _, group in rows])
    assert abs(counts["a"] - 79) <= 3
    assert abs(counts["b"] - 20) <= 2


def test_a_class_gets_validation_even_if_another_must_swap():
    for salt in "uvwxyz":
        groups = [salt + name for name in "11223"]
        # Group 2 has the only e and must train, so c validates on group 1, so d must train on group 3.
        held = hold_out(["c", "d", "c", "e", "d"], digests_of(range(5)), groups, 0.2)
        assert held == [True, True, False, False, False]


def test_one_group_leaves_nothing_to_hold_out():
    assert not held_counts(["a", "a", "b", "b"], ["site"] * 4)
    assert hold_out([], [], [], 0.2) == []


ROWS = st.lists(
    st.tuples(st.sampled_from("abcd"), st.integers(0, 40), st.none() | st.sampled_from("pqrstuvw")),
    min_size=1,
    max_size=40,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(ROWS, st.floats(0.01, 0.99))
def test_invariants(rows, fraction):
    def split(rows):
        labels, numbers, groups = zip(*rows, strict=True)
        return list(zip(rows, hold_out(labels, digests_of(numbers), groups, fraction), strict=True))

    result = split(rows)
    assert set(result) == set(split(rows[::-1]))
    train, val = ([row for row, held in result if held is side] for side in (False, True))
    assert {row[0] for row in train} == {row[0] for row in rows}
    assert not {row[1] for row in train} & {row[1] for row in val}
    assert {row[2] for row in train} & {row[2] for row in val} <= {None}
