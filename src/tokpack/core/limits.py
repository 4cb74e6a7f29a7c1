"""Sizes past which input is refused. docs/input.md states them for users."""

import math
import os
from contextlib import suppress
from pathlib import Path

MIB = 2**20

# One document, line or JSON value. The longest books are under 10 MB.
DOCUMENT_BYTES = 256 * MIB
# `tokenizers` needs a few hundred times a document's size in memory.
REFERENCE_DOCUMENT_BYTES = 16 * MIB
# How far a compressed file may expand once it is past DOCUMENT_BYTES. Text expands 3 to 20 times.
EXPANSION = 200
# The lines that a compressed file may hold: in any case, and for each stored byte.
FREE_LINES = 2_000_000
LINES_A_BYTE = 10
SEQ_LEN = 2**24
# The documents of a mix, repeats included. Planning holds up to 40 bytes for each.
MIXED_DOCUMENTS = 4_000_000_000
REPEATS = 10_000
# The files of `decontaminate`, and their text, of which a byte takes about ten in memory.
EVALUATION_BYTES = 512 * MIB
RECIPE_FILE_BYTES = 16 * MIB

# Not a limit: the text that is read at a time. Much more would fall out of a core's cache.
BATCH_BYTES = MIB


def memory() -> float:
    """The most bytes that the machine, `ulimit` and a container or Slurm job allow this process."""
    caps = [math.inf]
    with suppress(ImportError, OSError):  # Windows has none of these, and only Linux has the last.
        import resource

        caps += [resource.getrlimit(cap)[0] for cap in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        caps.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    caps.append(
                        int(Path(f"/sys/fs/cgroup/{controllers}/{folder}", name).read_text())
                    )
    return min(cap for cap in caps if cap > 0)
