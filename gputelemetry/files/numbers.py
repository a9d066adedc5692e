"""Numbers as people write them: with decimal commas, grouped digits and units."""

from collections.abc import Mapping

import polars as pl

NOT_AVAILABLE = r"(?i)^(|\[.*\]|<<<.*>>>|#?n/?a|nan|null|none|undefined|-+|\?|err!|not supported)$"

_UNIT = r"[^\d\s.,][^\d]*"
_GROUP_MARK = r"[ ,'\u{a0}\u{202f}\u{2019}]"
_DECIMAL_POINT = rf"^[-+]?(0\.\d+|\d{{4,}}\.\d+|\d*\.(\d\d?|\d{{4,}}))(\s*{_UNIT})?$"  # that cannot mark thousands
_NUMBER_AND_UNIT = rf"^([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*({_UNIT})?$"


def without_group_marks(text: pl.Series) -> pl.Series:
    """Take the thousands marks out of whole numbers that have several, so that none can be a decimal mark.

    >>> without_group_marks(pl.Series(["1.772.323.229", "1 772 323 229", "1.772"])).to_list()
    ['1772323229', '1772323229', '1.772']
    """
    grouped = text.str.contains(rf"^[1-9]\d{{0,2}}((\.\d{{3}}){{2,}}|({_GROUP_MARK}\d{{3}}){{2,}})$")
    return text.str.replace_all(r"\D", "").zip_with(grouped, text) if grouped.any() else text


def read_numbers(
    text: pl.Series, units: Mapping[str, float], *, decimal_comma: bool = False
) -> tuple[pl.Series, pl.Series | None]:
    """Read each cell's number, and the size of its unit if any cell has one. A unit not in `units` gives null.

    >>> numbers, sizes = read_numbers(pl.Series(["1.234,5 mW", "7", "3 kg"]), {"mw": 0.001}, decimal_comma=True)
    >>> numbers.to_list(), sizes.to_list()
    ([1234.5, 7.0, None], [0.001, None, None])
    """
    if decimal_comma:
        grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}(\.\d{{3}})+(,\d+)?(\s*{_UNIT})?$")
        # The commas may be another column's, such as a list of GPUs. Then this one's own points show it.
        if text.str.contains(",").any() or not text.str.contains(_DECIMAL_POINT).any():
            text = text.str.replace_all(".", "", literal=True).zip_with(grouped, text)
        text = text.str.replace(",", ".")
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers, None

    grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({_GROUP_MARK}\d{{3}})+(\.\d+)?(\s*{_UNIT})?$")
    text = text.str.replace_all(rf"(\d){_GROUP_MARK}", "$1").zip_with(grouped, text)
    number, unit = text.str.replace("−", "-").str.extract_groups(_NUMBER_AND_UNIT).struct.unnest()
    # Only what a unit can be written with is dropped, as in °C and (MB/s). Any other mark is damage.
    unit = unit.str.to_lowercase().str.replace("µ", "u").str.replace_all(r"[\s/()\[\].'[:^ascii:]]", "")
    sizes = unit.replace_strict(units, default=None, return_dtype=pl.Float64)
    number = number.cast(pl.Float64, strict=False).set(unit.is_not_null() & sizes.is_null(), None)
    return numbers.fill_null(number), sizes if sizes.count() else None
