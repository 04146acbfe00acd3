"""CoCT's similarity between programs: the alignment score of their function sequences."""

from collections.abc import Sequence

MATCH_SCORE = 1
MISMATCH_SCORE = -1
GAP_SCORE = -1


def needleman_wunsch(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the score of the best global alignment of the function sequences `first` and `second`."""
    previous_row = [GAP_SCORE * column for column in range(len(second) + 1)]
    for row_index, first_function in enumerate(first, 1):
        row = [GAP_SCORE * row_index]
        for column, second_function in enumerate(second):
            diagonal = previous_row[column] + (MATCH_SCORE if first_function == second_function else MISMATCH_SCORE)
            row.append(max(diagonal, previous_row[column + 1] + GAP_SCORE, row[column] + GAP_SCORE))
        previous_row = row
    return previous_row[-1]
