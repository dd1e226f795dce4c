"""Keeps a home under `max_gb`, by what `coach clean` may remove: never a version or a label."""

from coach_pipeline.automation.cleaning import clean
from coach_pipeline.automation.disk_space import home_bytes
from coach_pipeline.home.layout import Home


def keep_within_limit(home: Home) -> list[str]:
    """The oldest runs go first, and the cache last. Returns what there is to tell."""
    if (limit := home.settings().max_gb) is None or (size := home_bytes(home)) <= limit * 1e9:
        return []
    before = size
    keep = max(
        (len(home.all_runs(path.name)) for path in home.folder.glob("runs/[!.]*/")), default=0
    )
    while size > limit * 1e9 and keep >= 0:
        keep -= 1
        size -= sum(clean(home, max(keep, 1), with_cache=keep < 0, dry_run=False).values())
    news = [f"Freed {(before - size) / 1e9:.2f} GB, to keep within max_gb."] * (size < before)
    if size > limit * 1e9:
        news.append(
            f"{home.folder} takes {size / 1e9:.2f} GB, over max_gb, {limit:g}. The rest is "
            "versions, labels, logs and runs that are still needed. Raise max_gb."
        )
    return news
