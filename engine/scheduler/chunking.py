"""Dividing a step's token budget between prompts.

Each policy takes the tokens that the prompts still need, oldest first, and returns their shares.
"""

_SHORTEST_TAIL = 64  # a step of fewer tokens would spend most of its time reading the weights


def first_come_first_served(needs: list[int], budget: int) -> list[int]:
    shares = []
    for need in needs:
        shares.append(min(need, budget))
        budget -= shares[-1]
    return shares


def equal_progress(needs: list[int], budget: int) -> list[int]:
    """Equal shares, with what short prompts leave over divided among the longer ones."""
    shares = [0] * len(needs)
    for rank, index in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        shares[index] = min(needs[index], -(-budget // (len(needs) - rank)))
        budget -= shares[index]
    return shares


def whole_prompts(needs: list[int], budget: int, max_num_tokens: int) -> list[int]:
    """No chunks, except for a preempted sequence that has outgrown any step."""
    shares = first_come_first_served(needs, budget)
    return [
        share if share == need or need > max_num_tokens else 0
        for share, need in zip(shares, needs, strict=True)
    ]


def with_first_share(shares: list[int], index: int, least: int, budget: int) -> list[int]:
    """Raise one prompt's share to `least`, at the cost of the latest prompts."""
    own = max(shares[index], least)
    others = first_come_first_served(shares[:index] + shares[index + 1 :], budget - own)
    return [*others[:index], own, *others[index:]]


def short_of_the_tail(need: int, prompt_len: int) -> int:
    """For a prompt that is pulled as it is computed. Its last chunk cannot be, so that is short."""
    tail = max(_SHORTEST_TAIL, prompt_len // 32)
    return need - tail if need >= 2 * tail else need
