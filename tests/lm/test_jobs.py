import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from latentcert.lm.jobs import build_trie, shards

PROMPTS = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=2, max_size=6), min_size=1, max_size=12)


@given(PROMPTS, st.sampled_from([-1, -2, 0, 1]), st.booleans())
def test_a_final_node_sees_exactly_its_own_prompt(prompts, position, patched):
    trie = build_trie([np.array(prompt, np.int32) for prompt in prompts], position, patched)
    seen = trie.sees(trie.final, np.arange(len(trie)))
    for prompt, nodes, marked in zip(prompts, seen, trie.marked, strict=True):
        assert trie.token[nodes].tolist() == prompt
        assert trie.depth[nodes].tolist() == list(range(len(prompt)))
        assert np.flatnonzero(nodes)[position] == marked
    if patched:
        assert (seen[:, trie.marked] == np.eye(len(prompts))).all()
    else:
        assert len(trie) == len({tuple(p[: size + 1]) for p in prompts for size in range(len(p))})


def test_shards_cover_the_prompts_and_are_cut_between_trees():
    prompts = [np.array([7] * 500 + [tree] * 55 + [row] * 15) for tree in range(60) for row in range(25)]
    cuts = shards(prompts)
    assert [row for cut in cuts for row in range(cut.start, cut.stop)] == list(range(len(prompts)))
    assert all(cut.start % 25 == 0 for cut in cuts)
    assert all(3000 <= len(build_trie(prompts[cut])) <= 6600 for cut in cuts[:-1])
    assert len(cuts) > 2


def test_a_prompt_longer_than_a_shard_has_its_own():
    assert shards([np.full(7000, row) for row in range(2)]) == [slice(0, 1), slice(1, 2)]
    assert shards([]) == []
