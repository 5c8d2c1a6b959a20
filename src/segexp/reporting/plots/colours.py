"""The colours of all figures. They can be told apart without full colour vision."""

# Okabe and Ito's.
BLUE, VERMILION, GREEN, PURPLE = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, YELLOW = "#E69F00", "#56B4E9", "#F0E442"
INK, MUTED, FAINT = "#1F2933", "#6B7480", "#E7EAEE"

PALETTE = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY)  # on white, where yellow vanishes
# On scans: the brightest first, and then Paul Tol's.
CLASS_COLOURS = (
    *(SKY, ORANGE, GREEN, PURPLE, YELLOW, VERMILION, BLUE),
    *("#FFFFFF", "#AA4499", "#99DDFF", "#999933", "#EE8866", "#44BB99"),
)


def class_colour(class_index: int) -> str:
    """Classes count from 1."""
    return CLASS_COLOURS[(class_index - 1) % len(CLASS_COLOURS)]
