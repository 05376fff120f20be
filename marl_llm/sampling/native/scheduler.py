"""Continuous batching: decides which replies are prefilled and decoded next, and in which pages.

Sequences with the same beginning, under the same version of a policy, share its pages. So a later
turn computes only what is new, and the replies to one prompt share a row while they are equal. If
pages run out, the youngest replies wait, and are prefilled again.
"""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from marl_llm.model.trie import common_length
from marl_llm.sampling.native.sampler import PolicyVersion, SequenceState, append_forced, forced_token

_LONGEST_WAIT = 64  # decode steps, for other prompts to share a prefill with
Tokens = tuple[int, ...]


class PageCopy(NamedTuple):
    """The first tokens of a shared page, which a row needs in a page of its own."""

    source: int
    target: int
    tokens: int


class PagePool:
    """Hands out `count` pages of `size` tokens. Page 0 is never handed out: padding writes to it.

    A page is pinned while a running sequence reads it. A remembered sequence keeps its pages until
    they are needed for something else, so that a later prompt can share them. A remembered prompt
    also keeps its last hidden state, so that it needs no pass at all when it comes again.
    """

    def __init__(self, count: int, size: int) -> None:
        self.count = count
        self.size = size
        self.highest = 0  # that was ever handed out
        self._free = list(range(count - 1, 0, -1))
        self._pins = np.zeros(count, dtype=np.int64)
        self._holders = np.zeros(count, dtype=np.int64)  # pins and remembered sequences
        # The pages of each remembered sequence, least recently used first.
        self._remembered: OrderedDict[tuple[PolicyVersion, Tokens], list[int]] = OrderedDict()
        self._sorted: dict[PolicyVersion, list[Tokens]] = {}
        self._hidden: dict[tuple[PolicyVersion, Tokens], Tensor] = {}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    @property
    def available(self) -> int:
        """The number of pages that are not pinned."""
        return self.count - 1 - int(np.count_nonzero(self._pins))

    def allocate(self) -> int | None:
        """Returns a pinned page, or None if all are pinned."""
        if not self._free and self.available:
            while not self._free:
                self._forget(*next(iter(self._remembered)))
        if not self._free:
            return None
        page = self._free.pop()
        self._pins[page] = self._holders[page] = 1
        self.highest = max(self.highest, page)
        return page

    def pin(self, pages: Sequence[int]) -> None:
        self._pins[list(pages)] += 1
        self._holders[list(pages)] += 1

    def unpin(self, pages: Sequence[int]) -> None:
        self._pins[list(pages)] -= 1
        self._release(list(pages))

    def remember(self, version: PolicyVersion, tokens: Tokens, pages: Sequence[int]) -> None:
        """Notes that `pages` store `tokens`, as computed by `version`."""
        if tokens and (version, tokens) not in self._remembered:
            held = list(pages[: self.pages_for(len(tokens))])
            self._remembered[version, tokens] = held
            self._holders[held] += 1
            insort(self._sorted.setdefault(version, []), tokens)

    def remember_hidden(self, version: PolicyVersion, tokens: Tokens, hidden: Tensor) -> None:
        """Notes the last `hidden` state of `tokens`, for as long as those are remembered."""
        if (version, tokens) in self._remembered:
            self._hidden[version, tokens] = hidden

    def hidden_of(self, version: PolicyVersion, tokens: Tokens) -> Tensor | None:
        return self._hidden.get((version, tokens))

    def match(self, version: PolicyVersion, tokens: Tokens) -> tuple[int, list[int]]:
        """Returns the length of the longest stored prefix of `tokens`, and its pages."""
        known = self._sorted.get(version, [])
        place = bisect_left(known, tokens)
        # In sorted order, the longest common prefix is with a neighbour.
        neighbours = known[max(place - 1, 0) : place + 1]
        matches = [(common_length(tokens, neighbour), neighbour) for neighbour in neighbours]
        length, best = max(matches, default=(0, ()))
        if not length:
            return 0, []
        self._remembered.move_to_end((version, best))
        return length, self._remembered[version, best][: self.pages_for(length)]

    def forget_version(self, version: PolicyVersion) -> None:
        for tokens in list(self._sorted.get(version, ())):
            self._forget(version, tokens)

    def _forget(self, version: PolicyVersion, tokens: Tokens) -> None:
        known = self._sorted[version]
        del known[bisect_left(known, tokens)]
        if not known:
            del self._sorted[version]
        self._hidden.pop((version, tokens), None)
        self._release(self._remembered.pop((version, tokens)))

    def _release(self, pages: list[int]) -> None:
        self._holders[pages] -= 1
        self._free += [page for page in reversed(pages) if not self._holders[page]]


@dataclass(eq=False)
class DecodeRow:
    """Replies to one prompt that have been equal so far, which are computed as one."""

    replies: list[SequenceState]
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    length: int = 0  # the tokens that have a place in those pages
    borrows: bool = False  # another row may write to the rest of its last page
    in_flight: int = 0  # decode steps that were launched with it, and have not been read yet
    hidden: Tensor | None = None  # of its last token, from the prefill until the first draw

    @property
    def version(self) -> PolicyVersion:
        return self.replies[0].version

    def tokens(self) -> Tokens:
        """Returns the prompt, and the reply so far."""
        return self.replies[0].request.prompt_ids + tuple(self.replies[0].token_ids)

    def last_token(self) -> int:
        return (self.replies[0].token_ids or self.replies[0].request.prompt_ids)[-1]

    def ends_in_flight(self) -> bool:
        """Whether the token that is being drawn is the last that any of its replies may have."""
        return self.in_flight > 0 and all(
            len(reply.token_ids) + 1 >= reply.request.max_new_tokens for reply in self.replies
        )


class Scheduler:
    """Admits replies in order of arrival, and gives each row its pages.

    `next_batch` may be called before the previous batch's `regroup`, so that the device never waits
    for the host. A row in both then goes on with the token of its first reply. Replies that drew
    another one lose the later step, and take it again in a row of their own, at the same random
    number. So the replies are those of a sampler that waits.

    Even a small prefill pauses decoding for `prefill_steps`, so new prompts wait to share one.
    """

    def __init__(self, prefill_steps: int = 0) -> None:
        self._prefill_steps = prefill_steps
        self._waited = 0
        self.pool = PagePool(1, 1)
        self.running: list[DecodeRow] = []  # oldest first; a prompt's rows are adjacent
        self.copies: list[PageCopy] = []
        self._waiting: OrderedDict[Hashable, list[SequenceState]] = OrderedDict()

    def submit(self, reply: SequenceState) -> None:
        self._waiting.setdefault(row_key(reply), []).append(reply)

    def use(self, pool: PagePool) -> None:
        """Moves to another `pool`, in which running replies are prefilled again."""
        while self.running:
            self._preempt()
        self.pool = pool

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Within this, `admit` or `next_batch` lists `copies`, which the caller must make."""
        yield
        for copy in self.copies:
            self.pool.unpin([copy.source])
        self.copies = []

    def admit(self, max_rows: int) -> list[tuple[DecodeRow, int]]:
        """Returns the rows that start now, each with how many of its tokens are stored already.

        The caller computes the other tokens, and gives each row that has any its `hidden` state.
        """
        if not self._waiting or len(self.running) >= max_rows or not self._has_waited_enough():
            return []
        pool = self.pool
        admitted: list[tuple[DecodeRow, int]] = []
        forks = sum(len(row.replies) - 1 for row in self.running)  # each may need a page
        # A prefill reads all the weights, so it should serve several prompts. The first needs more
        # spare pages than the rest, and a few rows are admitted before there is a seat for them.
        while self._waiting and len(self.running) < max_rows + max_rows // 8:
            spare = pool.count // (64 if admitted else 24)
            row = DecodeRow(next(iter(self._waiting.values())))
            tokens = row.tokens()
            hidden = pool.hidden_of(row.version, tokens)
            stored, pages = pool.match(row.version, tokens[:-1] if hidden is None else tokens)
            pool.pin(pages)
            forks += len(row.replies) - 1
            needed = pool.pages_for(len(tokens)) - stored // pool.size
            if self.running and needed + forks + spare > pool.available:
                pool.unpin(pages)
                break
            self._waiting.popitem(last=False)
            row = DecodeRow(row.replies, array("i", pages), stored, borrows=True, hidden=hidden)
            self._grow(row, len(tokens) - stored)
            pool.remember(row.version, tokens, row.pages)
            self.running.append(row)
            admitted.append((row, stored))
        return admitted

    def next_batch(self, max_rows: int) -> list[DecodeRow]:
        """Returns the rows to decode, each with a place for its last token."""
        batch: list[DecodeRow] = []
        place = 0
        while place < len(self.running) and len(batch) < max_rows:
            row = self.running[place]
            if row.ends_in_flight():
                place += 1
            elif row.hidden is not None or self._grow(row, 1):
                row.in_flight += 1
                batch.append(row)
                place += 1
            else:
                self._preempt()
        return batch

    def regroup(self, batch: list[DecodeRow]) -> list[SequenceState]:
        """Splits the rows of `batch` whose replies have parted, and returns those that finished."""
        finished: list[SequenceState] = []
        successors: dict[DecodeRow, list[DecodeRow]] = {}
        for row in batch:
            row.in_flight -= 1
            goes_on_alone = len(row.replies) == 1 and not row.replies[0].stop_reason
            if row.replies and not goes_on_alone:
                finished += [reply for reply in row.replies if reply.stop_reason]
                successors[row] = self._split(row)
        if successors:
            self.running = [new for row in self.running for new in successors.get(row, (row,))]
        return finished

    def skip_forced(self) -> list[SequenceState]:
        """Adds forced tokens where no row has a choice, and returns the replies that this finished.

        The rows then wait, so that one prefill reads all those tokens. No step may be in flight.
        """
        if any(forced_token(row.replies) is None for row in self.running):
            return []
        replies: list[SequenceState] = []
        while self.running:
            row = self._retire(self.running.pop())
            replies += row
            if going_on := append_forced(row):
                self._wait_in_front(going_on)
        return [reply for reply in replies if reply.stop_reason]

    def _has_waited_enough(self) -> bool:
        """Counts a step of waiting, and ends the wait once it has cost as much as a prefill would."""
        self._waited += 1
        tokens_lost = self._waited * sum(map(len, self._waiting.values()))
        prefill_cost = self._prefill_steps * len(self.running)
        if tokens_lost < prefill_cost and self._waited < _LONGEST_WAIT:
            return False
        self._waited = 0
        return True

    def _split(self, row: DecodeRow) -> list[DecodeRow]:
        """Returns a row for each token that the unfinished replies of `row` drew."""
        branches: dict[int, list[SequenceState]] = {}
        for reply in row.replies:
            if not reply.stop_reason:
                branches.setdefault(reply.token_ids[-1], []).append(reply)
        # A step in flight has read the first reply's token, so only that branch can keep the row.
        kept_token = row.replies[0].token_ids[-1] if row.in_flight else next(iter(branches), -1)
        staying = branches.pop(kept_token, None)
        length = row.length - row.in_flight
        forks = []
        for replies in branches.values():
            pages = row.pages[: self.pool.pages_for(length)]
            self.pool.pin(pages)
            forks.append(DecodeRow(replies, pages, length, borrows=True))
        if not staying:
            self._retire(row)
            return forks
        row.replies = staying
        return [row, *forks]

    def _grow(self, row: DecodeRow, tokens: int) -> bool:
        """Makes places for more tokens. False if there is no page for them."""
        used = row.length % self.pool.size
        if tokens and used and row.borrows:
            if (page := self.pool.allocate()) is None:
                return False
            self.copies.append(PageCopy(row.pages[-1], page, used))
            row.pages[-1] = page
        while len(row.pages) * self.pool.size < row.length + tokens:
            if (page := self.pool.allocate()) is None:
                return False
            row.pages.append(page)
        row.length += tokens
        row.borrows = row.borrows and not tokens
        return True

    def _retire(self, row: DecodeRow) -> list[SequenceState]:
        """Frees the pages of `row`, and takes its replies out of it."""
        # A later turn may quote the reply. Its last token has not been read.
        self.pool.remember(row.version, row.tokens()[:-1], row.pages)
        self.pool.unpin(row.pages)
        replies, row.replies = row.replies, []  # so a step that is in flight adds no token to them
        return replies

    def _preempt(self) -> None:
        self._wait_in_front(self._retire(self.running.pop()))

    def _wait_in_front(self, replies: list[SequenceState]) -> None:
        key = row_key(replies[0])
        self._waiting.setdefault(key, []).extend(replies)
        self._waiting.move_to_end(key, last=False)


def row_key(reply: SequenceState) -> Hashable:
    """Returns a key that is equal for replies whose next token has the same distribution."""
    request = reply.request
    distribution = request.params.distribution, request.allowed, request.grammar
    return reply.version, request.prompt_ids, tuple(reply.token_ids), distribution
