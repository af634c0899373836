"""What a job will need, so that work waits its turn or is refused before the system has to kill the process."""

import contextlib
import os
import resource
from pathlib import Path

from decodecli.decoding.job import Task
from decodecli.models.runners.contract import ModelShape

_COPIES_OF_LOGITS = 4  # as the stages work on them
_CACHE_SLACK = 1.5  # a cache grows by half at a time
_HORIZON = 1024  # new tokens to plan for; a higher limit is seldom reached


def prompt_bytes(task: Task, shape: ModelShape) -> float:
    """Once for all the jobs that share the prompt."""
    length = len(task.start) + len(task.source)
    return _CACHE_SLACK * length * shape.token_bytes + length**2 * shape.pair_bytes


def step_bytes(task: Task, shape: ModelShape) -> float:
    return max(task.rows, len(task.given)) * shape.vocabulary * 4 * _COPIES_OF_LOGITS


def output_bytes(task: Task, shape: ModelShape) -> float:
    """If every row goes its own way to the limit."""
    return _CACHE_SLACK * task.rows * min(task.limit, _HORIZON) * shape.token_bytes


def shortage(task: Task, shape: ModelShape, free: float) -> str | None:
    """Why the job cannot run even alone."""
    needs = {
        "shorten the prompt": prompt_bytes(task, shape),
        "lower num_beams, top_k or num_return_sequences, or score less text": step_bytes(task, shape),
        # One row takes its memory slowly and usually ends early. A wide search does neither.
        "lower num_beams, top_k or max_new_tokens": output_bytes(task, shape) / _CACHE_SLACK / 2 * (task.rows > 1),
    }
    if sum(needs.values()) <= free:
        return None
    cure = max(needs, key=lambda name: needs[name])
    return f"this needs about {sum(needs.values()) / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free; {cure}"


def free_host_bytes() -> float:
    """The least that the machine, a container and `ulimit -v` leave, after what this process holds."""
    page, mapped, resident = os.sysconf("SC_PAGE_SIZE"), 0, 0
    with contextlib.suppress(OSError):
        mapped, resident = (int(count) * page for count in Path("/proc/self/statm").read_text().split()[:2])
    free = [os.sysconf("SC_PHYS_PAGES") * page - resident]
    with contextlib.suppress(OSError, ValueError):
        free.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - resident)
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(limit - mapped)
    return 0.9 * max(min(free), 0)
