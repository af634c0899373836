"""A branch as text."""

from decodecli.decoding.branch import Branch


def pieces(branch: Branch) -> list[str]:
    """The text of each token of a finished output. Joined, they are its text."""
    found, held = _read(branch)
    if branch.scan and branch.scan.overshoot:
        return _without_last(found, branch.scan.overshoot)
    if held:
        codec = branch.job.task.cursor.codec
        found[max(at for at, token in enumerate(branch.tokens()) if not codec.is_special(token))] += held
    return found


def settled_text(branch: Branch) -> str:
    """The text of an unfinished output, less whatever a later token could still change or cut."""
    found, _ = _read(branch)
    undecided = branch.scan.undecided(branch.job.task.stop_strings) if branch.scan else 0
    return "".join(_without_last(found, undecided))


def _read(branch: Branch) -> tuple[list[str], str]:
    found, cursor = [], branch.job.task.cursor
    for token in branch.tokens():
        piece, cursor = cursor.advance(token)
        found.append(piece)
    return found, cursor.flush()


def _without_last(found: list[str], characters: int) -> list[str]:
    room, kept = sum(map(len, found)) - characters, []
    for piece in found:
        kept.append(piece[: max(room, 0)])
        room -= len(piece)
    return kept
