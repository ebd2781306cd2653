"""The labels of rows of totals. The patterns are valid in RE2 and in Python, and must be matched ignoring case."""

TOTALS_LABEL_PATTERN = r"(grand |overall )?(total[es]?|sum|summe|gesamt(summe|ergebnis)?|totaal|somme):?"
TOTALS_PATTERN = rf"^\W*{TOTALS_LABEL_PATTERN}(\s|$)|\s{TOTALS_LABEL_PATTERN}\W*$"  # also "North Total"
SUBTOTAL_PATTERN = r"^\W*(sub[- ]?total|grand total|zwischensumme|sous-total)s?\W*$"  # never the name of a record
