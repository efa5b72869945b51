"""The lint check of src/'s layers refuses each kind of bad tree."""

import pytest

from tools.layers import problems

GOOD = {
    "compat.h": [],
    "hooks.h": [],
    "hooks.c": ["hooks.h", "planner/path.h"],
    "model/codes.h": ["compat.h", "storage/bufmgr.h"],
    "model/codes.c": ["model/codes.h"],
    "model/fit.h": ["model/codes.h"],
    "planner/path.h": ["model/fit.h"],
}


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        ({}, None),
        ({f"model/{n}.c": [] for n in range(29)}, None),
        ({f"model/{n}.c": [] for n in range(30)}, "model/ has 33 files"),
        ({"model/pq.c": ["planner/path.h"]}, "model/pq.c includes planner/path.h"),
        ({"model/pq.c": ["../planner/path.h"]}, "model/pq.c includes planner/path.h"),
        ({"planner/path.c": ["hooks.h"]}, "planner/path.c includes hooks.h"),
        ({"model/codes.c": ["model/fit.h"]}, "circle: model/codes -> model/fit -> model/codes"),
        ({"misc/thing.c": []}, "misc/ has no place"),
    ],
)
def test_a_tree_has_just_the_problem_that_was_added(tmp_path, added, expected):
    for name, headers in (GOOD | added).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(f'#include "{header}"\n' for header in headers))

    found = problems(tmp_path)
    assert len(found) == (expected is not None)
    assert all(expected in problem for problem in found)
