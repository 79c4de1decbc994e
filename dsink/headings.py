"""The fixed lists of words by which a heading, or a row's name, shows that it may not be data."""

import re
from collections.abc import Sequence


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A column with one of these headings may give each row its number.
NUMBERED_THINGS = _words(
    "id ids idx index key no nr num number serial barcode sample specimen subject patient donor participant individual "
    "cell gene word token doc document file filename name plot site station node vertex well record item object roi "
    "pid uid rowid userid taxid subj obs sr"
)
LABELS = NUMBERED_THINGS | _words(
    "label labels class cluster clusters group batch replicate rep condition treatment category type target code "
    "animal event frame slice track particle run trial visit plate fold year month week day date hour time timestamp "
    "timepoint age sex gender diagnosis outcome status chr chrom chromosome start end note notes comment comments "
    "remarks description mouse case celltype image days years hours"
)
SUMMARIES = _words("total totals totale subtotal sum summe somme suma gesamt all mean average avg median sd std stdev")
# These are annotations beside the bins of a histogram, and ordinary features of a point.
MEASUREMENTS = SUMMARIES | _words(
    "length depth size weight height width area count counts reads dose bmi ph temperature lat latitude lon longitude "
    "elevation altitude position wavelength wavenumber frequency nm mz wl diameter"
)
# A heading that ends in one of the first is a label, whatever comes before. Either end will do for the second.
LAST_WORDS = _words("id ids label labels cluster clusters batch")
OUTER_WORDS = _words("age year time depth length size total mean")
FILLERS = _words("n of in at s ms sec seconds min h hours days years yrs m cm bp row point seurat original")
# These stand beside a numbered series of bins without being named like it.
SERIES_ENDS = _words(
    "other others unclassified unassigned unknown unk rest none zero pan overflow underflow under over below above "
    "less more baseline control ctrl blank fsc ssc"
)
AXES = _words("x y z along across east north easting northing")
PLACE_WORDS = _words("pos position coord coordinate centroid center centre location global local px um µm mm km")
# These may follow a summary's word, as in "Total reads", or precede it.
SUMMARY_FILLERS = _words("grand row column overall dev reads count counts value values sites samples")
PAIR_WORDS = _words(
    "row col column source src target dst from to first second left right before after pre post query reference ref "
    "pair var sentence text image tumor tumour normal case control treated untreated a b i j u v x y 0 1 2"
)

UNNAMED = re.compile(r"|Unnamed: [\d.]+(_level_\d+)?|__index_level_\d+__|\.\.\.\d+|#")  # As pandas and R head them.
ID_HEADING = re.compile(r"(?i:(.*[ _.-])?ids?|(row|col)[ _.]?names?|index|(gene|cell|sample)id)|.*[a-z]I[dD]|level_0")
CLUSTERING = re.compile(r"leiden|louvain|phenograph|flowsom|k-?means|_snn_res", re.IGNORECASE)
EMBEDDING = re.compile(r"umap|(t|vi|opt)[-_. ]?sne", re.IGNORECASE)
NUMBERED_LABEL = re.compile(r"((meta)?clusters?|labels?)[_. ]?k?\d*", re.IGNORECASE)
# Cytometers record when and how they saw each event in these channels.
CLOCK = re.compile(
    r"time([ _].*|stamp|\d)?|position_t|hdr-.*|t[lm]sw|(event|cell)[ _]?length|event[ _]?(#|no|num|number|count|id)",
    re.I,
)


def words_in(heading: str) -> list[str]:
    """The words of a heading in lower case, without any unit in brackets."""
    bare = re.sub(r"\(.*\)|\[.*\]", "", heading)
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", bare).casefold())


def is_id_heading(heading: str) -> bool:
    """Whether a heading can mean nothing but ids, or is missing."""
    return bool(ID_HEADING.fullmatch(heading) or UNNAMED.fullmatch(heading))


def is_numbered_thing(heading: str) -> bool:
    return _is_made_of(words_in(heading), NUMBERED_THINGS)


def is_annotation(heading: str, among_features: bool = False) -> bool:
    """Whether a heading is that of labels. Among the bins of histograms, so is that of a measurement or a summary."""
    if is_id_heading(heading) or CLUSTERING.search(heading):
        return True
    if among_features and (CLOCK.fullmatch(heading) or NUMBERED_LABEL.fullmatch(heading)):
        return True
    if not among_features and heading.casefold() in ("row", "m/z"):
        return True
    words = words_in(heading)
    if not words or any(map(str.isdecimal, words)):  # A numbered heading, such as "day 3", names a bin.
        return False
    if words[-1] in LAST_WORDS or _is_made_of(words, LABELS if among_features else LABELS | MEASUREMENTS):
        return True
    return not among_features and not OUTER_WORDS.isdisjoint((words[0], words[-1]))


def is_summary(name: str) -> bool:
    """Whether a row or a column is named like Total, Grand mean or Std. dev. ALL is a kind of leukaemia."""
    words = [word for word in words_in(name) if word not in SUMMARY_FILLERS]
    if name == "ALL" or not words:
        return False
    return SUMMARIES.issuperset(words) or (len(words) > 1 and name.endswith(" Total"))


def is_axis(heading: str, beside: Sequence[str] | None = None) -> bool:
    """Whether a heading names an axis of space. R heads row numbers X, so any others must name another axis too."""
    axes = AXES.intersection(words_in(heading))
    if not axes or beside is None:
        return bool(axes)
    others = AXES.intersection(word for other in beside for word in words_in(other)) - axes
    return bool(others) and not (heading == "X" and "x" in beside)


def is_only_axis(heading: str) -> bool:
    """Whether a heading is such as z or centroid_z, and not such as z_score, or the age_y that a merge leaves."""
    return is_axis(heading) and _is_made_of(words_in(heading), AXES | PLACE_WORDS)


def lookalikes(names: Sequence[str]) -> set[str]:
    """The names that are in the lists, but that their company shows to be data: No beside Yes, or ID among states."""
    if len(names) > 3 and all(len(name) == 2 and name.isalpha() and name.isupper() for name in names):
        return {*names}
    return {"NO"} | ({"No", "no"} if {"Yes", "yes"} & {*names} else set())


def heads_pairs(cells: Sequence[str]) -> bool:
    """Whether two cells are headings such as source and target, or sample_1 and sample_2."""
    return all(_is_made_of(words_in(cell), PAIR_WORDS | NUMBERED_THINGS) for cell in cells)


def _is_made_of(words: Sequence[str], listed: frozenset[str]) -> bool:
    meant = [word for word in words if word not in FILLERS or word in listed]
    return bool(meant) and listed.issuperset(meant)


GEOGRAPHIC_AXES = ("latitude", "longitude")


def geographic_axis(heading: str) -> str | None:
    """Which of the `GEOGRAPHIC_AXES` a heading such as `lat`, `nav_lon` or `decimalLatitude` names, if either."""
    words = {*re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower())}
    if words & {"lat", "lats", "latitude"}:
        return "latitude"
    return "longitude" if words & {"lon", "lons", "lng", "long", "longitude"} else None
