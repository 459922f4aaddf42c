"""The command that shows and empties the cache."""

from collections import Counter
from typing import Annotated

from typer import Option

from latentcert.cli.output import say
from latentcert.schema.errors import InputError


def cache(clear: Annotated[bool, Option("--clear", help="Remove every cached result.")] = False) -> None:
    """Show where the cache is and what it holds, or empty it."""
    from latentcert.work.eviction import UNNAMED_RUNS, entries, evict, folder_size
    from latentcert.work.folders import cache_folder
    from latentcert.work.limits import CACHE_SETTING, cache_bound, size_text

    folder, bound = cache_folder(), cache_bound()
    if clear and not evict(folder, 0):
        raise InputError(f"A running study is using {folder}. Clear it when that has ended.")
    sizes: Counter[str] = Counter()
    for entry in entries(folder):
        sizes[entry.folder.parent.name] += entry.size
    say(f"{folder} holds {size_text(sizes.total())}. Its bound, {CACHE_SETTING}, is {bound / 1e9:g}.")
    for task, size in sizes.most_common():
        say(f"  {task}: {size_text(size)}")
    if runs := folder_size(folder / UNNAMED_RUNS):
        say(f"Runs that were given no out take {size_text(runs)} more, in {folder / UNNAMED_RUNS}. They are kept.")
