import pytest

from latentcert.papers.worlds import WORLDS


@pytest.mark.parametrize(
    ("name", "states", "actions", "commuting"), [("s4", 24, 6, 3), ("s5", 120, 10, 15), ("z11", 121, 10, 21)]
)
def test_the_worlds_have_their_known_algebra(name, states, actions, commuting):
    world = WORLDS[name]()
    assert (world.table.shape, len(world.commuting()), len(world.inverses())) == ((states, actions), commuting, actions)
