"""The precision of reported angles."""


def round_angle(degrees: float) -> float:
    """Rounds to a tenth of a degree, within (-180, 180]."""
    return (1800 - (1800 - round(degrees * 10)) % 3600) / 10
