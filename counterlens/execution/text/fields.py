"""Finds the fields that business documents print with no label, or with several similar ones.

A small model confuses an issuer with a brand and a total with the cash that was tendered, and it cuts an address short.
These fields have a conventional position and form, so the layout finds them more reliably.
"""

import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import takewhile

from counterlens.execution.text.cells import Cell
from counterlens.execution.text.layout import merge_boxes
from counterlens.execution.text.matching import normalize_text, tokenize_words
from counterlens.execution.text.page import DATE_PATTERN, WORDED_DATE_PATTERN, Line, PageText
from counterlens.images.boxes import Box

HEADER_LINE_COUNT = 8
MAX_ADDRESS_LINES = 4
MAX_ABSENT_RELEVANCE = 0.35
MAX_ROUNDING = Fraction(1, 10)

_ISSUER_WORDS = set(
    tokenize_words(
        "company business firm organization organisation store shop merchant vendor seller retailer supplier "
        "restaurant establishment issuer issued issuing"
    )
)
_ADDRESS_WORDS = set(tokenize_words("address located location situated street postal mailing"))
_DATE_WORDS = set(tokenize_words("date dated day issue"))
_ASKS_FOR_DATE = re.compile(r"\b(date|dated|day|when)\b", re.IGNORECASE)
_TOTAL_WORDS = set(
    tokenize_words("total pay paid payable owe owed due spend spent charged charge billed altogether overall")
)
_BUYER_WORDS = set(tokenize_words("customer buyer client shopper"))
_TAX_INCLUDED = re.compile(r"\b(including|inclusive of|with|after) (tax|taxes|vat|gst|rounding)\b")
_YES_NO_OR_COUNT = re.compile(r"(is|are|was|were|does|did|do|has|how many)\b", re.IGNORECASE)
# Words that do not narrow a request for a field.
_GENERIC_WORDS = set(
    tokenize_words(
        "receipt invoice bill document letter slip ticket image picture purchase transaction sale order name amount "
        "sum cost price value money grand final full all i we me you my your our it its please printed shown "
        "listed tell give read find extract come came made make called named sold bought buy purchased visit visited "
        "appear appears stated indicated recorded displayed written mentioned given according provided provide "
        "produced generated belong take took place happen occur complete exact entire whole physical can could would "
        "need get got identify everything top header end say"
    )
)
_VALUE_TYPE_WORDS = set(
    tokenize_words("number no code id date time title heading address total mentioned written given")
)
_LAYOUT_WORDS = set(tokenize_words("top bottom left right above below beside corner first last line word logo box"))
_FIELD_QUESTION = re.compile(r"(what|how much)( is|'s| was) the\b", re.IGNORECASE)
_LEGAL_FORM = re.compile(
    r"\b(inc|llc|llp|ltd|limited|plc|corp|corporation|gmbh|sarl|s\.?r\.?l|pty|pte|pvt|bhd|berhad)\b\.?", re.IGNORECASE
)
_POSTAL_CODE = re.compile(
    r"[^\W\d]{2}[.,]* ?\d{5,6}\b(?![-/.]?\d{1,3}\b|-[^\W\d])|(?<![\w-])\d{5},? ?[^\W\d]{2}|\b[A-Z]\w{1,3} \d[A-Z]{2}\b"
)
# Another field: a label, a telephone or registration number, a price, a web address or the document's type.
_NOT_ADDRESS = re.compile(
    r"^(?!\W*no\b)[^,]*:|\d{7}|\d{6}[ -]?[^\W\d]\b|\d{3}[-. ]\d{3,4}[-. ]\d{4}"
    r"|\d\.\d\d\b|@|www\.|\b(tel|phone|fax|reg|vat|gst|invoice|receipt|bill)\b",
    re.IGNORECASE,
)
_TOTAL_LABEL = re.compile(r"total|\b(due|payable|to pay)\b", re.IGNORECASE)
_FINAL_LABEL = re.compile(r"grand|final|round|\bnett?\b|\bdue\b|payable|to pay", re.IGNORECASE)
_PARTIAL_LABEL = re.compile(r"sub|qty|quantity|item|excl|before|saving|discount|point|tender|change", re.IGNORECASE)
_TENDERED_LABEL = re.compile(r"cash|tender|paid", re.IGNORECASE)
_CHANGE_LABEL = re.compile(r"change", re.IGNORECASE)


def find_requested_field(page: PageText, question: str) -> Line | None:
    """Return the date, address, total or issuer of `page` if `question` asks for just that, and the layout shows it."""
    if not page.is_document or page.chart_cells or _YES_NO_OR_COUNT.match(question):
        return None
    question = _TAX_INCLUDED.sub("", question.casefold())
    words = set(tokenize_words(question)) - _GENERIC_WORDS
    # Any other word may narrow the request, as in "shipping address" or "store manager".
    if _ASKS_FOR_DATE.search(question):
        return find_date(page.lines) if words <= _DATE_WORDS | _ISSUER_WORDS else None
    if words & _ADDRESS_WORDS or (words & _ISSUER_WORDS and re.search(r"\bwhere\b", question)):
        return find_address(page.lines) if words <= _ADDRESS_WORDS | _ISSUER_WORDS else None
    if (words & _TOTAL_WORDS or "how much" in question) and not question.startswith(("who", "which")):
        return find_total(page.cells) if words <= _TOTAL_WORDS | _ISSUER_WORDS | _BUYER_WORDS else None
    return find_issuer(page.lines) if set() < words <= _ISSUER_WORDS else None


def is_absent_field(page: PageText, question: str, answer_box: Box | None) -> bool:
    """Return whether `question` names a field that `page` lacks, so that the answer in `answer_box` is another's.

    That is so if the field's name is not printed, no line resembles it, and the answer is unprinted or has a label.
    """
    field_words = set(tokenize_words(question)) - _GENERIC_WORDS - _ISSUER_WORDS - _VALUE_TYPE_WORDS
    if not page.is_document or page.chart_cells or not field_words or not _FIELD_QUESTION.match(question):
        return False
    if field_words & _LAYOUT_WORDS:  # it describes a position, and not a label
        return False
    if field_words & page.words or page.score_lines(" ".join(sorted(field_words))).max() >= MAX_ABSENT_RELEVANCE:
        return False
    line = page.find_line(answer_box) if answer_box else None
    return answer_box is None or (line is not None and bool(re.match(r"\W*[^\W\d][^:|]*[:|]", line.text)))


def trim_to_date(answer: str, question: str) -> str:
    """Return the date in `answer` without the time beside it, if `question` asks only for a date."""
    match = DATE_PATTERN.search(answer)
    asks_for_date = _ASKS_FOR_DATE.search(question) and "time" not in question.lower()
    return match[0] if match and asks_for_date and re.search(r"\d:\d\d", answer) else answer


def find_date(lines: Sequence[Line]) -> Line | None:
    """Return the date in `lines` if they have just one, and it is in digits."""
    dates = {match[0]: line.box for line in reversed(lines) for match in DATE_PATTERN.finditer(line.text)}
    if len(dates) != 1 or any(WORDED_DATE_PATTERN.search(line.text.lower()) for line in lines):
        return None
    return Line(*dates.popitem())


def find_address(lines: Sequence[Line]) -> Line | None:
    """Return the first postal address in `lines`: a line with a postal code, and the lines that belong to it."""
    indices = _find_address_indices(lines)
    if not indices:
        return None
    address_lines = [lines[index] for index in indices]
    text = " ".join(line.text.replace(" | ", " ") for line in address_lines)
    return Line(text.rstrip(","), merge_boxes(line.box for line in address_lines))


def find_issuer(lines: Sequence[Line]) -> Line | None:
    """Return the first name with a legal form above the address, or else the name directly above the address."""
    address_indices = _find_address_indices(lines)
    header = lines[: min([*address_indices, HEADER_LINE_COUNT])]
    for line in header:
        legal_forms = list(_LEGAL_FORM.finditer(line.text))
        if legal_forms and len(line.text[: legal_forms[0].start()].split()) > 1:
            return Line(line.text[: legal_forms[-1].end()].rpartition(" | ")[2], line.box)
    names = [line for line in header if _is_name(line.text)]
    return names[-1] if names and address_indices and address_indices[0] <= HEADER_LINE_COUNT else None


def find_total(cells: Sequence[Cell]) -> Line | None:
    """Return the amount to pay: the total that equals the cash less the change, or else the final or largest one."""
    tendered_amounts = [cell.value for cell in cells if _TENDERED_LABEL.search(cell.row)]
    changes = [abs(cell.value) for cell in cells if _CHANGE_LABEL.search(cell.row)]
    paid_amounts = {tendered - change for tendered in tendered_amounts for change in changes}
    totals = [
        cell
        for cell in cells
        if _TOTAL_LABEL.search(cell.row) and (cell.value in paid_amounts or not _PARTIAL_LABEL.search(cell.row))
    ]
    if not totals:
        return None
    largest = max(cell.value for cell in totals)
    best = max(
        totals,
        key=lambda cell: (
            cell.value in paid_amounts,
            bool(_FINAL_LABEL.search(cell.row)) and cell.value > largest / 2,
            cell.value >= largest - MAX_ROUNDING,
            cell.box.top,
        ),
    )
    return Line(best.text, best.box)


def _find_address_indices(lines: Sequence[Line]) -> list[int]:
    def is_address_line(index: int) -> bool:
        if not 0 <= index < len(lines):
            return False
        return not (_NOT_ADDRESS.search(lines[index].text) or _LEGAL_FORM.search(lines[index].text))

    for anchor, line in enumerate(lines):
        if not (_POSTAL_CODE.search(line.text) and is_address_line(anchor)):
            continue
        above: list[int] = []
        while len(above) < MAX_ADDRESS_LINES - 1 and is_address_line(anchor - len(above) - 1):
            above.append(anchor - len(above) - 1)
        # An address starts at a line with a house number or a comma. Above that is the name.
        starts = [index for index in [anchor, *above] if re.search(r"\d\S* \D|\D \d|,", lines[index].text)]
        start = min(starts, default=anchor)
        has_region_line = is_address_line(anchor + 1) and _is_region(lines[anchor + 1], line)
        end = anchor + 1 if has_region_line else anchor
        if start < end or "," in line.text:
            return list(range(start, end + 1))
    # With no postal code, it is the block between a company's name and the next field.
    for name_index, line in enumerate(lines[:HEADER_LINE_COUNT]):
        block = list(takewhile(is_address_line, range(name_index + 1, len(lines))))
        has_number = any(re.search(r"\d", lines[index].text) for index in block)
        if _LEGAL_FORM.search(line.text) and 1 < len(block) <= MAX_ADDRESS_LINES and has_number:
            return block
    return []


def _is_region(line: Line, previous: Line) -> bool:
    """Whether `line` is the state or country that ends an address."""
    is_adjacent = line.box.top < previous.box.bottom + line.box.height / 2
    return is_adjacent and _is_name(line.text) and len(line.text.split()) <= 3


def _is_name(text: str) -> bool:
    letter_count = sum(map(str.isalpha, text))
    return letter_count >= max(5, 0.8 * len(normalize_text(text))) and not _NOT_ADDRESS.search(text)
