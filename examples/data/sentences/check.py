"""Gives 1 to a single sentence of 6 to 18 words that has both of the record's words, and 0 to anything else."""

import json
import re
import sys

for line in sys.stdin:
    sample = json.loads(line)
    answer, record = sample["answer"].strip(), sample["record"]
    words = re.findall(r"[a-z']+", answer.lower())
    is_sentence = re.fullmatch(r"[A-Z][A-Za-z,' -]*[.!]", answer) is not None
    has_both = record["first"] in words and record["second"] in words
    print(int(is_sentence and has_both and 6 <= len(words) <= 18), flush=True)
