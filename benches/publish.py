"""Writes the figures into the manual: the page of results, the chart, and the README's table."""

import math
import pickle
import re
from pathlib import Path
from xml.sax.saxutils import escape

from benches import report, units
from benches.report import Headline, Section

ROOT = Path(__file__).parents[1]
LATEST = ROOT / "target/bench"
ROW, LABELS, BARS, TEXT = 26, 290, 300, 260


def keep(part: str, header: str, section: Section) -> None:
    LATEST.mkdir(parents=True, exist_ok=True)
    (LATEST / part).write_bytes(pickle.dumps((header, section)))


def write(parts: list[str], header: str) -> None:
    """Takes each part from its latest run, which must have had the same machine and versions."""
    kept = {it: pickle.loads((LATEST / it).read_bytes()) for it in parts if (LATEST / it).exists()}
    if missing := [part for part in parts if kept.get(part, [None])[0] != header]:
        raise SystemExit(f"nothing was written, since these must be run too: {' '.join(missing)}")
    sections = [section for _, section in kept.values()]
    verdicts = [verdict for section in sections for verdict in section.verdicts]
    page = [
        "# Results",
        "`benches/run --publish` writes this page. [Benchmarks](benchmarks.md) has the method.",
        header,
        "## Targets",
        report.verdicts(verdicts),
        "## Tables",
        *(section.text for section in sections if section.text),
    ]
    (ROOT / "docs/results.md").write_text("\n\n".join(page) + "\n")

    leads = [section.headline for section in sections if section.headline]
    (ROOT / "docs/speed.svg").write_text(_chart(leads))
    rows = [
        {
            "Workload": lead.title,
            "ringfeed": f"{units.rate(lead.rate)} {lead.unit}/s",
            "Fastest peer": f"{units.rate(lead.peer_rate)} ({lead.peer})",
        }
        for lead in leads
    ]
    readme = ROOT / "README.md"
    table = re.compile(r"^\| Workload .*?\n(?=\n)", re.MULTILINE | re.DOTALL)
    readme.write_text(table.sub(f"{report.table(rows)}\n", readme.read_text(), count=1))


def _chart(leads: list[Headline]) -> str:
    """Bars of ringfeed's rate over its fastest peer's, with a line at 1."""
    ratios = [lead.rate / lead.peer_rate for lead in leads]
    unit, height = BARS / math.ceil(max(ratios)), ROW * (len(leads) + 2)
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABELS}" y="20" font-weight="bold">Times the fastest peer\'s rate</text>',
    ]
    for row, (lead, ratio) in enumerate(zip(leads, ratios, strict=True), 1):
        top, width = row * ROW + 8, round(ratio * unit)
        shapes += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(lead.title)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{width}" height="18" fill="#2a6fb0"/>',
            f'<text x="{LABELS + width + 6}" y="{top + 14}">{ratio:.1f} x {lead.peer}</text>',
        ]
    one = LABELS + round(unit)
    shapes.append(f'<path d="M{one} {ROW + 4}V{height - 20}" stroke="#e8a33d" stroke-width="2"/>')
    shapes.append(f'<text x="{one}" y="{height - 6}" text-anchor="middle">1 x</text>')
    size = f'width="{LABELS + BARS + TEXT}" height="{height}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])
