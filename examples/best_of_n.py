"""Tries several commands at once from one prepared state, and keeps the work of the best.

Each attempt runs in a fork of its own. SCORE then runs there and prints a number, and the highest wins.

    python best_of_n.py WORKSPACE 'make deps' './score.sh' './agent --seed 1' './agent --seed 2'
"""

import asyncio
import re
import sys

import execd


async def attempt(fork, command, score):
    """The attempt's score, or None if it failed."""
    if not (await fork.run(command, timeout=600)).ok:
        return None
    # Whatever scoring writes is no part of the work.
    done = await fork.checkpoint()
    scored = await fork.run(score, timeout=600)
    await fork.rewind(done)
    return float(scored.text) if scored.ok and re.fullmatch(r"-?\d+(\.\d+)?\s*", scored.text) else None


async def main(directory, prepare, score, *commands):
    async with await execd.aio.open(directory) as workspace:
        base = await workspace.branch()
        undecided = [base]
        try:
            if not (prepared := await base.run(prepare)).ok:
                return f"cannot prepare: {prepare!r} exited with {prepared.exit_code}"
            ready = await base.checkpoint("ready")
            forks = await asyncio.gather(*(base.fork(point=ready) for _ in commands))
            undecided += forks
            scores = await asyncio.gather(*(attempt(*it, score) for it in zip(forks, commands, strict=True)))
            if not (finished := [n for n, it in enumerate(scores) if it is not None]):
                return "no attempt succeeded"
            best = max(finished, key=scores.__getitem__)
            # If the commit is refused, the winner is kept for a person.
            undecided.remove(forks[best])
            await forks[best].commit()
            print(f"committed {commands[best]!r}, which scored {scores[best]:g}")
        finally:
            await asyncio.gather(*(branch.abort() for branch in undecided))


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])) if sys.argv[4:] else __doc__)
