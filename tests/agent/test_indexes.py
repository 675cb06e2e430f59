"""Both indexes, with groups and with rows left out."""

import random

import pytest

from clawloop.agent.nearest import KnownAnswer, NearestExamples
from clawloop.agent.similarity import TextIndex, VectorIndex
from clawloop.core.digest import digest
from clawloop.llm.vectors import packed


def test_vectors_are_ranked_by_cosine_and_ties_by_position():
    index = VectorIndex(packed([[0, 1], [9, 9], [1, 0], [1, 1]]))
    (query,) = packed([[1, 0.2]])
    assert [*index.search(query, 9)] == [2, 1, 3, 0]
    assert index.search(query, 2, without={2}) == pytest.approx({1: 0.83, 3: 0.83}, abs=0.01)
    assert index.search(query, 2, without={0, 1, 2, 3}) == {}
    assert [*index.search(query, 1, boosts=[1, 0, 0, 0])] == [0]
    with pytest.raises(ValueError, match="gave 3 dimensions"):
        index.search(packed([[1, 2, 3]])[0], 1)


def test_a_text_scores_its_cosine_and_its_boost():
    index = TextIndex(["lost my card", "euro"])
    assert index.search("lost my card", 2, boosts=[0, 2]) == pytest.approx({1: 2, 0: 1}, abs=0.01)


def test_a_typical_member_of_a_near_group_beats_an_odd_member_of_a_far_one():
    vectors, groups = packed([[1, 0], [0, 1], [0, 1], [1, 0.2], [1, 0.3]]), "aaabb"
    assert [[*VectorIndex(vectors, each).search(vectors[0], 1)] for each in ((), groups)] == [[0], [3]]
    texts = ["lost my card", "exchange rate", "euro fees", "lost my cards", "lost the card"]
    assert [[*TextIndex(texts, each).search(texts[0], 1)] for each in ((), groups)] == [[0], [3]]


@pytest.mark.parametrize("seed", range(5))
def test_a_row_that_is_left_out_has_no_effect_on_its_group(seed):
    dice = random.Random(seed)
    vectors = packed([[dice.gauss(0, 1) for _ in range(6)] for _ in range(20)])
    groups = dice.choices("abcde", k=20)
    expected = VectorIndex(vectors[:-2], groups[:-2]).search(vectors[-1], 20)
    assert VectorIndex(vectors, groups).search(vectors[-1], 20, without={18, 19}) == expected


def examples(*answers):
    chats = ([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": each}] for each in answers)
    return tuple(KnownAnswer(task_id=str(n), cluster=n, messages=chat) for n, chat in enumerate(chats))


def test_an_answer_is_shown_no_more_often_than_allowed():
    nearest = NearestExamples(k=4, per_answer=2, examples=examples(*"aaaabcd"))
    assert [each.answer for each in nearest.choose([{"role": "user", "content": "Hi"}])] == [*"cbaa"]


def test_examples_from_an_earlier_release_keep_their_version():
    (known,) = examples("a")
    assert NearestExamples(k=2, examples=(known,)).version == digest(2, [("0", 0, known.messages)])
