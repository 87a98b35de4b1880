"""The tables of docs/papers/classification.md."""

from .common import listing, markdown, rows


def classes_depth() -> str:
    setting = {"classes": "Classes", "ridge": "Ridge", "condition": "κ"}
    rates = {"predicted": "Predicted rate", "rate": "Measured"}
    return listing(rows("classes-depth", "rates"), **setting, **rates, depth="Depth for 1e-5")


def classes_methods() -> str:
    accuracy = {"accuracy": "Accuracy", "gain": "Less logistic's"}
    loss = {"log_loss": "Log loss", "excess_loss": "Less logistic's"}
    found = rows("classes-tables", "methods")
    return listing(found, method="", **accuracy, **loss, calibration_error="Calibration error")


def classes_tables() -> str:
    methods = [row["method"] for row in rows("classes-tables", "methods")]
    sizes = "rows", "columns", "classes"

    def line(row: dict) -> list:
        scores = ("{:.3f} ({:.2f})".format(*row[method]) for method in methods)
        return [row["table"], *(row[size] for size in sizes), *scores]

    header = ["", *map(str.capitalize, sizes), *methods]
    return markdown(header, map(line, rows("classes-tables", "tables")))


def classes_laplace() -> str:
    setting = {"likelihood": "Labels", "amplitude": "Amplitude", "mean": "Mean"}
    latent = {"shift": "Shift of f", "shift_error": "MCMC's error", "width": "Width of f"}
    label = {"distance": "Total variation", "distance_error": "MCMC's error"}
    return listing(rows("classes-laplace", "distances"), **setting, **latent, **label)
