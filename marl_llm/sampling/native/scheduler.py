"""Continuous batching: decides which replies are prefilled and decoded next, and in which pages."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from marl_llm.model.forward_cache import NOT_KEPT
from marl_llm.sampling.native.kv_cache import PagePool, Tokens
from marl_llm.sampling.native.sampler import SequenceState, Version

_LONGEST_WAIT = 64  # decode steps, for other prompts to share a prefill with


@dataclass(eq=False)
class Row:
    """Replies to one prompt that have been equal so far, which are computed as one."""

    replies: list[SequenceState]
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    length: int = 0  # the tokens that have a place in those pages
    borrows: bool = False  # another row may write to the rest of its last page
    node: int = NOT_KEPT  # of its last token, in the model's forward cache
    in_flight: int = 0  # decode steps that were launched with it, and whose tokens are not yet appended

    @property
    def version(self) -> Version:
        return self.replies[0].version

    def history(self) -> Tokens:
        """Returns every token but the last, which the next decode step reads."""
        return (self.replies[0].request.prompt_ids + tuple(self.replies[0].token_ids))[:-1]

    def last_token(self) -> int:
        return (self.replies[0].token_ids or self.replies[0].request.prompt_ids)[-1]

    def ends_in_flight(self) -> bool:
        """Whether the token that is being drawn is the last that any of its replies may have."""
        return self.in_flight > 0 and all(
            len(reply.token_ids) + 1 >= reply.request.max_new_tokens for reply in self.replies
        )


class Scheduler:
    """Admits replies in order of arrival. If pages run out, the youngest wait to be prefilled again.

    `next_batch` may be called before the previous batch's `regroup`, so that the device never waits for the
    host. A row in both then goes on with the token of its first reply. Replies that drew another one lose
    the later step, and take it again in a row of their own.

    Args:
        prefill_steps: how many decode steps even a small prefill costs. New replies wait to share one,
            until they have lost as many tokens as it would cost those that are running.
    """

    def __init__(self, prefill_steps: int = 0) -> None:
        self._prefill_steps = prefill_steps
        self._waited = 0
        self.pool = PagePool(1, 1)
        self.running: list[Row] = []  # oldest first; a prompt's rows are adjacent
        self.copies: list[tuple[int, int, int]] = []  # the page to read, the page to write, and the tokens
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
        for source, _, _ in self.copies:
            self.pool.unpin([source])
        self.copies = []

    def admit(self, max_rows: int) -> list[tuple[Row, int]]:
        """Returns the rows that start now, each with the number of its tokens that are stored already."""
        pool = self.pool
        admitted: list[tuple[Row, int]] = []
        if not self._waiting or len(self.running) >= max_rows:
            return admitted
        self._waited += 1
        lost = self._waited * sum(map(len, self._waiting.values()))
        if lost < self._prefill_steps * len(self.running) and self._waited < _LONGEST_WAIT:
            return admitted
        self._waited = 0
        forks = sum(len(row.replies) - 1 for row in self.running)  # each may need a page
        # A prefill reads all the weights, so it waits for room for several prompts, and takes a few ahead.
        while self._waiting and len(self.running) < max_rows + max_rows // 8:
            spare = pool.count // (64 if admitted else 24)
            row = Row(next(iter(self._waiting.values())))
            history = row.history()
            stored, pages = pool.match(row.version, history)
            pool.pin(pages)
            forks += len(row.replies) - 1
            needed = pool.pages_for(len(history) + 1) - stored // pool.size
            if self.running and needed + forks + spare > pool.available:
                pool.unpin(pages)
                break
            self._waiting.popitem(last=False)
            row = Row(row.replies, array("i", pages), stored, borrows=True)
            self._grow(row, len(history) - stored)
            pool.remember(row.version, history, row.pages)
            self.running.append(row)
            admitted.append((row, stored))
        return admitted

    def next_batch(self, max_rows: int) -> list[Row]:
        """Returns the rows to decode, each with a place for one more token."""
        batch: list[Row] = []
        place = 0
        while place < len(self.running) and len(batch) < max_rows:
            row = self.running[place]
            if row.ends_in_flight():
                place += 1
            elif self._grow(row, 1):
                row.in_flight += 1
                batch.append(row)
                place += 1
            else:
                self._preempt()
        return batch

    def regroup(self, batch: list[Row]) -> list[SequenceState]:
        """Splits the rows of `batch` whose replies drew different tokens. Returns the finished replies."""
        finished: list[SequenceState] = []
        successors: dict[Row, list[Row]] = {}
        for row in batch:
            row.in_flight -= 1
            goes_on_alone = len(row.replies) == 1 and not row.replies[0].stop_reason
            if row.replies and not goes_on_alone:
                finished += [reply for reply in row.replies if reply.stop_reason]
                successors[row] = self._split(row)
        if successors:
            self.running = [new for row in self.running for new in successors.get(row, (row,))]
        return finished

    def _split(self, row: Row) -> list[Row]:
        """Returns a row for each token that the unfinished replies of `row` drew."""
        branches: dict[int, list[SequenceState]] = {}
        for reply in row.replies:
            if not reply.stop_reason:
                branches.setdefault(reply.token_ids[-1], []).append(reply)
        own_token = row.replies[0].token_ids[-1] if row.in_flight else next(iter(branches), -1)
        staying = branches.pop(own_token, None)
        length = row.length - row.in_flight
        forks = []
        for replies in branches.values():
            pages = row.pages[: self.pool.pages_for(length)]
            self.pool.pin(pages)
            forks.append(Row(replies, pages, length, borrows=True, node=row.node))
        if not staying:
            self._retire(row)
            return forks
        row.replies = staying
        return [row, *forks]

    def _grow(self, row: Row, tokens: int) -> bool:
        """Makes places for more tokens. False if there is no page for them."""
        used = row.length % self.pool.size
        if tokens and used and row.borrows:
            if (page := self.pool.allocate()) is None:
                return False
            self.copies.append((row.pages[-1], page, used))
            row.pages[-1] = page
        while len(row.pages) * self.pool.size < row.length + tokens:
            if (page := self.pool.allocate()) is None:
                return False
            row.pages.append(page)
        row.length += tokens
        row.borrows = row.borrows and not tokens
        return True

    def _retire(self, row: Row) -> None:
        self.pool.remember(row.version, row.history(), row.pages)  # a later turn may quote the reply
        self.pool.unpin(row.pages)
        row.replies = []  # so a step that is in flight adds no token to them

    def _preempt(self) -> None:
        row = self.running.pop()
        key = row_key(row.replies[0])
        self._waiting.setdefault(key, []).extend(row.replies)
        self._waiting.move_to_end(key, last=False)
        self._retire(row)


def row_key(reply: SequenceState) -> Hashable:
    """Is equal for replies whose next token has the same distribution."""
    request = reply.request
    distribution = request.temperature, request.top_p, request.top_k, request.allowed
    return reply.version, request.prompt_ids, tuple(reply.token_ids), distribution
