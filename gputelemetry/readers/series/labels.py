"""Read a series' name and labels, as Prometheus or a Grafana legend spells them."""

import re

NAME = "__name__"
# The key may be quoted and followed by a colon, as in a column of labels that was written as JSON.
_PAIR = re.compile(r'\s*+"?([A-Za-z_][\w.-]*+)"?\s*+[=:]\s*+"((?:[^"\\]|\\.)*+)"\s*+,?')
_LEGEND = re.compile(r"(?i)(?:(\w[\w.-]*?)(?::\d{2,5})?[\s:/,_-]+)?(?:gpu|nvidia)[\s_:#-]?(\d{1,4})")
_SHORT_LEGEND = re.compile(r"([A-Za-z][\w.-]*)\s*[:/-]\s*(\d{1,2})")
_LONGEST_LEGEND = 300


def parse_labels(text: str) -> dict[str, str] | None:
    """Read `key="value"` pairs, with or without braces; or give None for any other text.

    >>> parse_labels(r'{gpu="0", modelName="a \\"b\\""}')
    {'gpu': '0', 'modelName': 'a "b"'}
    """
    text = text.strip().removeprefix("{").removesuffix("}").rstrip()
    labels, at = {}, 0
    while at < len(text):
        if not (pair := _PAIR.match(text, at)):
            return None
        labels[pair[1]] = re.sub(r"\\(.)", lambda escape: escape[1].replace("n", "\n"), pair[2])
        at = pair.end()
    return labels


def parse_series(text: str) -> dict[str, str] | None:
    """Read `name{labels}`, where either part may be absent."""
    name, brace, rest = text.strip().partition("{")
    labels = parse_labels(rest) if rest.endswith("}") or not brace else None
    if labels is None or not name.strip():
        return labels
    return {NAME: name.strip()} | labels


def parse_legend(text: str) -> dict[str, str] | None:
    """Read a legend that names a GPU, and perhaps its host, but no metric.

    >>> parse_legend("GPU 3"), parse_legend("node07 - gpu1"), parse_legend("Power")
    ({'gpu': '3'}, {'node': 'node07', 'gpu': '1'}, None)
    """
    text = text.strip()
    if len(text) > _LONGEST_LEGEND or not (legend := _LEGEND.fullmatch(text) or _SHORT_LEGEND.fullmatch(text)):
        return None
    return ({"node": legend[1]} if legend[1] else {}) | {"gpu": legend[2]}
