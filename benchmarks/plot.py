"""Draws the README's plot from the ratios that stand in bold in docs/benchmarks.md."""

import re
from html import escape
from math import log
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
# | measure | peer | ... | **ratio** ...
HEADLINE = re.compile(r"^\| (.*?) \| (.*?) \|.*\*\*([\d.]+)x\*\*", re.MULTILINE)
WIDTH, ROW, LABELS, BARS = 820, 26, 440, 320


def draw(page: str) -> str:
    rows = HEADLINE.findall(page)
    pixels_per_log = BARS / log(max(float(ratio) for _, _, ratio in rows))
    height = ROW * (len(rows) + 2)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="{LABELS}" y="20" font-weight="bold">Speed over the peer (logarithmic, from 1x)</text>',
    ]
    for number, (measure, peer, ratio) in enumerate(rows, start=1):
        y, length = ROW * number + 10, round(max(log(float(ratio)), 0) * pixels_per_log)
        label = escape(f"{measure}, over {peer}".replace("`", ""))
        lines += [
            f'<text x="{LABELS - 10}" y="{y + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{length}" height="18" fill="#2a6fb0"/>',
            f'<text x="{LABELS + length + 6}" y="{y + 13}">{ratio}x</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw((DOCS / "benchmarks.md").read_text()))
