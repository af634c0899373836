"""A branch as text."""

from decodecli.decoding.branch import Branch


def pieces(branch: Branch) -> list[str]:
    """The text of each token of a finished output. Joined, they are its text."""
    found, held_back = _read(branch)
    if branch.scan and branch.scan.overshoot:
        return _without_last(found, branch.scan.overshoot)
    if held_back:
        is_special = branch.job.rules.cursor.codec.is_special
        last_with_text = max(position for position, token in enumerate(branch.tokens()) if not is_special(token))
        found[last_with_text] += held_back
    return found


def settled_text(branch: Branch) -> str:
    """The text of an unfinished output, less whatever a later token could still change or cut."""
    text = "".join(_read(branch)[0])
    if branch.scan is None:
        return text
    undecided = branch.scan.overshoot or branch.scan.undecided(branch.job.rules.stop_strings)
    return text[: len(text) - undecided]


def settled_pieces(branch: Branch) -> list[str]:
    """The texts of as many of its first tokens as will read the same in the finished output."""
    found, _ = _read(branch)
    excess = sum(map(len, found)) - len(settled_text(branch))
    while branch.parent and branch.spelled and (excess > 0 or branch.spelled[1].pending):
        excess -= len(found.pop())
        branch = branch.parent
    return found


def _read(branch: Branch) -> tuple[list[str], str]:
    """Each token's text, and what is held back as part of a character. A token is decoded only once."""
    found = []
    cursor = branch.job.rules.cursor
    for step in branch.lineage():
        step.spelled = step.spelled or cursor.advance(step.choice.token)
        piece, cursor = step.spelled
        found.append(piece)
    return found, cursor.flush()


def _without_last(found: list[str], characters: int) -> list[str]:
    room = sum(map(len, found)) - characters
    kept = []
    for piece in found:
        kept.append(piece[: max(room, 0)])
        room -= len(piece)
    return kept
