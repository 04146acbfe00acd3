"""English noun inflection and articles."""

NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_IRREGULAR_PLURALS = {
    "man": "men", "woman": "women", "gentleman": "gentlemen", "policeman": "policemen", "child": "children",
    "person": "people", "foot": "feet", "tooth": "teeth", "mouse": "mice", "goose": "geese", "leaf": "leaves",
    "knife": "knives", "shelf": "shelves", "calf": "calves", "scarf": "scarves", "loaf": "loaves",
    "wolf": "wolves", "hoof": "hooves", "tomato": "tomatoes", "potato": "potatoes", "mango": "mangoes",
    "bus": "buses", "cookie": "cookies", "brownie": "brownies", "hoodie": "hoodies", "tie": "ties",
    "pie": "pies", "cactus": "cacti", "lens": "lenses", "sheep": "sheep", "deer": "deer", "fish": "fish",
}  # fmt: skip
_IRREGULAR_SINGULARS = {plural: singular for singular, plural in _IRREGULAR_PLURALS.items()}
_PLURAL_ONLY_NOUNS = {"pants", "shorts", "jeans", "glasses", "sunglasses", "scissors", "clothes", "goggles", "stairs"}
_UNCOUNTABLE_NOUNS = {
    "grass", "water", "sand", "snow", "sky", "food", "furniture", "clothing", "hair", "dirt", "gravel", "bread",
    "rice", "meat", "cheese", "broccoli", "lettuce", "sauce", "fur", "footwear", "luggage", "ground", "air",
    "pavement", "cardboard", "paper", "coffee", "wine", "milk", "soup", "equipment", "graffiti", "frosting",
}  # fmt: skip


def singularize(noun: str) -> str:
    """Return the singular of `noun`. Only the last word of a compound is inflected."""
    modifiers, separator, head = noun.rpartition(" ")
    if head in _IRREGULAR_SINGULARS:
        head = _IRREGULAR_SINGULARS[head]
    elif noun in _PLURAL_ONLY_NOUNS or head.endswith(("ss", "us")) or head in _IRREGULAR_PLURALS:
        return noun
    elif head.endswith("ies"):
        head = head[:-3] + "y"
    elif head.endswith(("ches", "shes", "sses", "xes")):
        head = head[:-2]
    else:
        head = head.removesuffix("s")
    return modifiers + separator + head


def pluralize(noun: str) -> str:
    """Return the plural of `noun`, or `noun` itself if it is plural or uncountable."""
    if is_plural(noun) or not is_countable(noun):
        return noun
    modifiers, separator, head = noun.rpartition(" ")
    if head in _IRREGULAR_PLURALS:
        head = _IRREGULAR_PLURALS[head]
    elif head.endswith("y") and head[-2:-1] not in "aeiou":
        head = head[:-1] + "ies"
    else:
        head += "es" if head.endswith(("ch", "sh", "s", "x")) else "s"
    return modifiers + separator + head


def is_plural(noun: str) -> bool:
    """Return whether `noun` takes a plural verb."""
    return singularize(noun) != noun or noun in _PLURAL_ONLY_NOUNS


def is_countable(noun: str) -> bool:
    """Return whether `noun` has both a singular and a plural."""
    return noun not in _PLURAL_ONLY_NOUNS and noun.rpartition(" ")[2] not in _UNCOUNTABLE_NOUNS


def get_article(noun: str, first_word: str = "") -> str:
    """Return "a ", "an " or "" for a phrase whose head is `noun` and which starts with `first_word`."""
    if is_plural(noun) or not is_countable(noun):
        return ""
    return "an " if (first_word or noun).startswith(tuple("aeiou")) else "a "
