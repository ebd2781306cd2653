"""The table of `format1_findings/`. Rows 0 to 6 each have one error, for a different detector."""

import pyarrow as pa

FDS = ["zip -> town"]


def build_table():
    rows = range(300)
    towns = [("Ashford", "Birmingham", "Carlisle", "Dundee")[row % 4] for row in rows]
    net, tax = [100 + row * 37 % 811 for row in rows], [10 + row * 53 % 307 for row in rows]
    return pa.table(
        {
            "zip": [f"Z{1000 + 37 * (row % 12)}" for row in rows],
            "town": ["Dundee", "Birmingam", "CARLISLE", "N/A", *towns[4:]],
            "size": [{4: "12 oz", 5: "8000000"}.get(row, str(8 + row * 13 % 401)) for row in rows],
            "net": net,
            "tax": tax,
            "total": [77 if row == 6 else net[row] + tax[row] for row in rows],
        }
    )
