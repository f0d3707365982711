"""The page pool, against plain lists."""

import random
from types import SimpleNamespace

import pytest

from tilefill.engine.pages import KvSequence, PagePool
from tilefill.errors import OutOfMemory


@pytest.mark.parametrize("seed", range(20))
def test_sequences_behave_as_private_lists_and_leak_nothing(seed):
    rng, memory = random.Random(seed), [[None] * 32 for _ in range(64)]
    pool = PagePool(
        64, SimpleNamespace(copy_page=lambda source, target: memory.__setitem__(target, list(memory[source])))
    )
    sequences, lists = [KvSequence() for _ in range(4)], [[] for _ in range(4)]
    for stamp in range(150):
        one, other = rng.sample(range(4), 2)
        sequence, start, action = sequences[one], rng.randint(0, len(lists[one])), rng.random()
        if action < 0.2:
            pool.truncate(sequences[other], 0)
            sequences[other], lists[other] = pool.fork(sequence), list(lists[one])
        elif action < 0.35:
            pool.truncate(sequence, start)
            del lists[one][start:]
        else:
            slots = range(start, min(start + rng.randint(1, 70), 300))
            pool.make_writable(sequence, slots)
            for slot in slots:
                memory[sequence.pages[slot // 32]][slot % 32] = stamp
            lists[one][slots.start : slots.stop] = [stamp] * len(slots)
            sequence.length = max(sequence.length, slots.stop)
        assert [[memory[s.pages[at // 32]][at % 32] for at in range(s.length)] for s in sequences] == lists
        assert pool.in_use == len({page for each in sequences for page in each.pages})
    for sequence in sequences:
        pool.truncate(sequence, 0)
    assert pool.in_use == 0


def test_a_fork_copies_only_the_page_it_writes_and_a_full_pool_refuses():
    copies = []
    pool, first = PagePool(4, SimpleNamespace(copy_page=lambda *pages: copies.append(pages))), KvSequence()
    pool.make_writable(first, range(96))
    second = pool.fork(first)
    pool.make_writable(second, [40, 41])
    assert (copies, first.pages, second.pages) == ([(1, 3)], [0, 1, 2], [0, 3, 2])
    with pytest.raises(OutOfMemory, match="KV pages"):
        pool.make_writable(second, [0])
