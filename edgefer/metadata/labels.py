"""Expression labels, and their alternative spellings."""

UNCERTAIN = "uncertain"
SYNONYMS = {
    "anger": "angry",
    "disgusted": "disgust",
    "fearful": "fear",
    "happiness": "happy",
    "pain": "painful",
    "sadness": "sad",
    "surprised": "surprise",
}


def normalize_label(label: str) -> str:
    """Return the standard spelling of `label`, in lower case and without surrounding whitespace."""
    folded = label.strip().casefold()
    return SYNONYMS.get(folded, folded)
