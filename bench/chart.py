"""Draws each trainer's share of the sgemm rate as bars, with a panel for each model."""

from pathlib import Path

LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP = 110, 260, 24, 66
PANEL_WIDTH = LABEL_WIDTH + BAR_WIDTH + 20


def panel(title: str, shares: dict[str, float]) -> list[str]:
    parts = [f'<text x="{LABEL_WIDTH}" y="{TOP - 12}" font-weight="bold">{title} parameters</text>']
    for row, (trainer, share) in enumerate(shares.items()):
        y, width = TOP + row * ROW_HEIGHT, round(share * BAR_WIDTH)
        colour = "#1f6feb" if trainer.startswith("zrun") else "#6e7781"
        parts += [
            f'<text x="{LABEL_WIDTH - 8}" y="{y + 14}" text-anchor="end">{trainer}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{BAR_WIDTH}" height="18" fill="#eaeef2"/>',
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width}" height="18" fill="{colour}"/>',
            f'<text x="{LABEL_WIDTH + width - 6}" y="{y + 14}" text-anchor="end" fill="white">'
            f"{share:.0%}</text>",
        ]
    return parts


def write_chart(path: Path, panels: dict[str, dict[str, float]]) -> None:
    width = PANEL_WIDTH * len(panels)
    height = TOP + ROW_HEIGHT * max(map(len, panels.values())) + 8
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
        ' font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        '<text x="12" y="24" font-size="15">Speed on 2 CPU ranks, as a share of the sgemm rate</text>',
    ]
    for index, (title, shares) in enumerate(panels.items()):
        lines += [f'<g transform="translate({index * PANEL_WIDTH})">', *panel(title, shares), "</g>"]
    path.write_text("\n".join([*lines, "</svg>\n"]))
