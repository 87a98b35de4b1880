"""The tables of docs/reference/scikit-learn.md."""

from .common import distinct, estimate, markdown, rows, where


def _losses(classes: bool) -> str:
    found = where(rows("tables-raw", "losses"), classes=classes)
    methods = distinct(found, "method")

    def line(table: str) -> list:
        baseline, *rivals = where(found, table=table)[:3]
        best = min(rivals, key=lambda row: row["loss"]["mean"])["method"]
        theirs = (f"{row['loss']['mean']:.3f}" for row in (baseline, *rivals))
        ours = (
            f"{row['loss']['mean']:.3f} ({estimate(row[f'less_{best}'])})"
            for row in where(found, table=table)[3:]
        )
        return [table + " †" * baseline["held_out"], *theirs, *ours]

    header = ["", "Commonest class" if classes else "Mean", "Boosting", "Linear"]
    return markdown(
        [*header, *(f"`{m}`" for m in methods[3:])], map(line, distinct(found, "table"))
    )


def raw_numbers() -> str:
    return _losses(False)


def raw_classes() -> str:
    return _losses(True)
