"""Goodput against the split, beside the best mixed fleet's."""

from collections.abc import Iterator

from ...loadtest.charts import xy_chart
from ...loadtest.load.summary import rounded
from ..result import SearchResult

_BAR_WIDTH = 44


def text_plot(result: SearchResult) -> Iterator[str]:
    shown = [*result.splits, *filter(None, [result.best(is_split=False)])]
    highest, width = max(c.goodput for c in shown) or 1, max(len(c.name) for c in shown)
    for each in shown:
        bar = "#" * round(_BAR_WIDTH * each.goodput / highest)
        yield f"  {each.name:>{width}}  {bar:<{_BAR_WIDTH}}  {rounded(each.goodput)}"


def svg_plot(result: SearchResult) -> str:
    splits = [(each.fleets[0].num_workers, each.goodput) for each in result.splits]
    series = {"Split": splits} if splits else {}
    if mixed := result.best(is_split=False):
        end = max((count for count, _ in splits), default=1)
        series[f"Best mixed fleet, {mixed.name}"] = [(0, mixed.goodput), (end, mixed.goodput)]
    return xy_chart(
        "Simulated goodput", series, x_label="context servers", unit="requests/s", marks="both"
    )
