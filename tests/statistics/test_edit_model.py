import numpy as np
import pytest

from grimp_ops.statistics.edit_model import EditType, compute_log_likelihood_ratio, describe_edit, match_digit_edits


@pytest.mark.parametrize(
    ("observed", "edit_type", "inserted"),
    [
        ("Exter", EditType.DELETION, ""),
        ("Exteer", EditType.TRANSPOSITION, ""),
        ("Exetqer", EditType.INSERTION, "q"),
        ("Exqter", EditType.SUBSTITUTION, "q"),
        ("Exqtqr", EditType.MULTIPLE_SUBSTITUTIONS, "qq"),
        ("Exqtr", EditType.MULTIPLE_EDITS, "q"),
        ("xeter", EditType.FIRST_DELETION, ""),
        ("retexE", EditType.REVERSAL, ""),
        ("Exe", EditType.TRUNCATION, ""),
        ("Exeter**", EditType.SUFFIX, "*"),
    ],
)
def test_describe_edit_classifies_edit(observed, edit_type, inserted):
    edit = describe_edit("Exeter", observed)
    assert (edit.edit_type, edit.inserted_characters) == (edit_type, inserted)


def test_compute_log_likelihood_ratio_decreases_with_distance():
    near, far, unrelated = (compute_log_likelihood_ratio("Falmouth", text) for text in ("Falmoth", "Fxlmoth", "Dundee"))
    assert near > far > unrelated == 0


def test_match_digit_edits_ignores_decimal_point_and_short_numbers():
    observed, intended = np.array([1234.0, 12.74, 17.0, 9876.0]), np.array([12.34, 12.34, 12.0, 1234.0])
    assert match_digit_edits(observed, intended).tolist() == [True, True, False, False]
