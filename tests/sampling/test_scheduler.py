"""The scheduler and its pages, driven with no model: each slot holds the token that was written to it."""

import random
from types import SimpleNamespace

import pytest

from marl_llm.sampling.native.sampler import PolicyVersion, SequenceState
from marl_llm.sampling.native.scheduler import PagePool, Scheduler
from marl_llm.types import Request

END, SIZE = 0, 4
MODEL = SimpleNamespace(eos_ids=(END,))


@pytest.mark.parametrize("pages", [40, 100, 4000])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_every_row_reads_its_own_history(seed, pages, runs_ahead):
    rng, scheduler, slots = random.Random(seed), Scheduler(), {}
    scheduler.use(PagePool(pages, SIZE))
    versions = [PolicyVersion(policy, 0, {}) for policy in "ab"]
    prompts, unfinished, submitted = [(1, 2, 3)], set(), 0
    launched = [], {}

    def places(row):
        return [(row.pages[place // SIZE], place % SIZE) for place in range(row.length)]

    def copy():
        for source, target, count in scheduler.copies:
            slots.update({(target, offset): slots[source, offset] for offset in range(count)})

    while unfinished or submitted < 40:
        if submitted < 40 and rng.random() < 0.5:
            prompt = rng.choice(prompts)[: rng.randint(1, 50)] + tuple(
                rng.choices([1, 2], k=rng.randint(0, 9))
            )
            version = rng.choice(versions)
            for _ in range(rng.randint(1, 5)):
                reply = SequenceState(Request("", prompt, (), rng.choice([1, 3, 20, 20])), version, 0, MODEL)
                scheduler.submit(reply)
                unfinished.add(reply)
            submitted += 1
        with scheduler.copying():
            admitted = scheduler.admit(16)
            for row, stored in admitted:
                new = zip(places(row)[stored:], row.tokens()[stored:], strict=True)
                slots.update({place: (row.version, token) for place, token in new})
                if stored < row.length:
                    row.hidden = row.version, row.tokens()
                    scheduler.pool.remember_hidden(*row.hidden, row.hidden)
            copy()
        with scheduler.copying():
            batch = scheduler.next_batch(16)
            copy()
        for row in batch:
            if row.hidden:
                assert row.hidden == (row.version, row.tokens())
                row.hidden = None
            else:
                read = launched[1][row.replies[0]][0] if row.in_flight > 1 else row.last_token()
                slots[places(row)[-1]] = row.version, read
        drawn = {
            reply: (rng.choices([END, 1, 2], [1, 10, 3])[0], [slots[place] for place in places(row)])
            for row in batch
            for reply in row.replies
        }
        if runs_ahead:
            launched, (batch, drawn) = (batch, drawn), launched
        for reply in [reply for row in batch for reply in row.replies]:
            token, context = drawn[reply]
            assert context == [
                (reply.version, read) for read in (*reply.request.prompt_ids, *reply.token_ids)
            ]
            assert not reply.stop_reason
            reply.append(token, 0.0)
        for reply in scheduler.regroup(batch):
            unfinished.remove(reply)
            prompts.append(reply.request.prompt_ids + tuple(reply.token_ids))
    assert scheduler.pool.available == pages - 1


@pytest.mark.parametrize(
    ("prefill_steps", "running", "arriving", "wait"),
    [(0, 20, 1, 0), (8, 0, 1, 0), (8, 20, 4, 39), (8, 20, 1, 63)],
)
def test_a_prompt_waits_as_long_as_its_prefill_would_hold_up_the_others(
    prefill_steps, running, arriving, wait
):
    scheduler, version = Scheduler(prefill_steps), PolicyVersion("a", 0, {})
    scheduler.use(PagePool(200, 16))

    def submit(token, seed):
        scheduler.submit(SequenceState(Request("a", (token, 1), (), 99), version, seed, None))

    for token in range(running):
        submit(token, 0)
    assert len(scheduler.admit(128)) == running
    for seed in range(arriving):
        submit(running, seed)
    assert next(step for step in range(99) if scheduler.admit(128)) == wait
