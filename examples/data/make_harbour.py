"""Writes harbour.txt, a made-up log that a tiny model learns in a minute. Each entry refers back to its own start."""

import random
from pathlib import Path

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
WEATHER = ["Fog lay on the water", "The wind came from the north", "It rained until noon", "The sea was calm"]
SAILORS = ["keeper", "cook", "pilot", "smith", "baker", "doctor", "mate", "weaver"]
BOATS = ["blue skiff", "old ferry", "red barge", "small yawl", "green punt", "tall ketch"]
PLACES = ["reef", "island", "river mouth", "sandbank", "far light", "deep channel"]
CATCHES = ["crabs", "herring", "eels", "oysters", "mackerel", "lobsters"]
COUNTS = ["two", "five", "nine", "twelve", "twenty", "forty"]
ENDINGS = [
    "The {catch} went to the inn, and the {sailor} went to bed.",
    "Then the {sailor} tied up the {boat} and sold the {catch}.",
    "Nobody else went to the {place}, for the {boat} had a leak.",
]


def entry(day: str, generator: random.Random) -> str:
    weather, sailor, boat, place, count, catch, ending = (
        generator.choice(words) for words in (WEATHER, SAILORS, BOATS, PLACES, COUNTS, CATCHES, ENDINGS)
    )
    trip = f"The {sailor} took the {boat} to the {place} and came back with {count} {catch}."
    return f"{day}. {weather}. {trip} {ending.format(sailor=sailor, boat=boat, place=place, catch=catch)}\n"


if __name__ == "__main__":
    seeded = random.Random(0)
    Path(__file__).with_name("harbour.txt").write_text("".join(entry(day, seeded) for day in DAYS * 60))
