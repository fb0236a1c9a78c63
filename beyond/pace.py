"""Pacing: how much of a draft to verify, and when not to draft at all.

Costs are counted in plain steps, and come from earlier timings of this machine. The pacer itself
never reads a clock, so with the same timings a text is always decoded in the same rounds.
"""

import itertools
from dataclasses import dataclass

from numpy import ndarray
from torch import Tensor

from speculative import Round

# Drafting is paid for out of an account of time saved. When that runs dry, drafting pauses, for
# twice as many steps each time, until the account has been full again. So a drafter that only loses
# costs the opening balance, and then one failed round a pause. Where lookup goes on in the pauses,
# the drafter gets no credit for what lookup could have copied.
OPENING_BALANCE, FULL = 1.0, 6.0
FIRST_PAUSE, LONGEST_PAUSE = 2, 64
MEMORY = 0.9  # how much of the running sums one round leaves
CHILD = 0.6  # the share of a node's score that its best child typically has


@dataclass(frozen=True)
class Costs:
    draft: float  # the drafter's pass
    level: float  # each level of the tree
    verify: dict[int, float]  # for each size of draft, the anchor included
    lookup: float = 0.0  # each level of a tree from lookup alone


class Pacer:
    """`worth_drafting` is asked between rounds. The other two are asked within a round and read
    its scores from the device, so a compiled round, which has one size, does without them."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        # A row's mean cost, in whichever of the larger drafts it is least.
        few, *_ = sizes = sorted(costs.verify)
        slopes = [(costs.verify[n] - costs.verify[few]) / max(1, n - few) for n in sizes]
        self.row_cost = min(slopes[len(sizes) // 2 :])
        self.worth_drafting(None)

    def worth_drafting(self, last: Round | None, copied: int = 0) -> bool:
        if last is None:  # a new text
            self.balance, self.promised, self.levels = OPENING_BALANCE, 0.0, 0
            self.waiting, self.pause = 0, FIRST_PAUSE
            self.kept = self.expected = 2.0  # drafts accepted, and as many as their scores foretold
            self.gained = self.spent = 4.0  # tokens, and their cost
        elif self.waiting <= 0 and last.draft:
            drafting, self.levels = self.costs.draft + self.levels * self.costs.level, 0
            cost = drafting + self.costs.verify[len(last.draft)]
            anyway = max(0.0, 1 + copied - self.costs.verify[len(last.draft)]) * bool(copied)
            self.balance = min(self.balance + len(last.tokens) - cost - anyway, FULL)
            if self.balance == FULL:
                self.pause = FIRST_PAUSE
            elif self.balance < 0:
                self.balance, self.waiting = 0.0, self.pause
                self.pause = min(2 * self.pause, LONGEST_PAUSE)
            self.kept = MEMORY * self.kept + last.drafted + 0.2
            self.expected = MEMORY * self.expected + self.promised + 0.2
            self.gained = MEMORY * self.gained + len(last.tokens)
            self.spent = MEMORY * self.spent + cost
        else:
            self.waiting -= 1
        return self.waiting <= 0

    def worth(self) -> float:
        """A unit of score, in plain steps. Scores run high at a temperature, or on strange text;
        and a token is worth less time the faster tokens are coming anyway."""
        return min(1.2, self.kept / self.expected) * min(1.0, self.spent / self.gained)

    def least_score(self) -> float:
        """What a node must beat for its child to pay for one more level and its own row."""
        return (self.costs.level + self.row_cost) / (CHILD * self.worth())

    def too_unlikely(self, scores: Tensor) -> bool:
        """Whether the search should stop after a level with these scores, best first."""
        self.levels += 1
        return not scores[0].item() > self.least_score()

    def choose_size(self, scores: Tensor | ndarray) -> int:
        """The size that saves the most time, given the nodes' scores, best first."""
        drafts = [total - 1 for total in itertools.accumulate(scores.tolist())]
        sizes, worth = [size for size in self.costs.verify if size <= len(drafts)], self.worth()
        size = max(sizes, key=lambda n: drafts[n - 1] * worth - self.costs.verify[n])
        self.promised = drafts[size - 1]
        return size
