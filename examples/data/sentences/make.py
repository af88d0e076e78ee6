"""Writes words.csv: pairs of words for a model to put into one sentence."""

import itertools
import random
from pathlib import Path

WORDS = """anchor apple baker basket bell boat bread bridge candle captain castle cat cloud coffee doctor dog door
farmer fire fish forest garden ghost harbour hat horse island key king ladder lantern letter map market mirror moon
mountain music night ocean piano pirate queen rain river road rope sailor school shadow snow soldier storm teacher
tiger tower train village wind window winter wolf"""

pairs = random.Random(0).sample(list(itertools.permutations(WORDS.split(), 2)), 500)
Path(__file__).with_name("words.csv").write_text("first,second\n" + "".join(f"{a},{b}\n" for a, b in pairs))
