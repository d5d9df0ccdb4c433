"""The fixed prompts. Each asks for well over 128 tokens."""

import bisect

PROMPTS = {
    "code": (
        "Write a Python class for a least-recently-used cache with get, put and delete methods. "
        "Give every method a docstring.",
        "Write a JavaScript function that parses one line of CSV, including quoted fields and "
        "escaped quotes, then show three example calls.",
        "Write a complete C program that reads integers from standard input, sorts them with "
        "merge sort and prints the median.",
    ),
    "editing": (
        "Fix the spelling and grammar, and give the whole corrected text:\n\n"
        "Last saturday our street held it's first repair cafe in the old libary. About fourty "
        "people come with broken lamps, toasters and bicycles, and the volunters was able to mend "
        "most of them before lunch. The longest queue were at the sewing table, where two sisters "
        "patched coats untill they ran out of thread. We learnt that we need more extention "
        "leads, better signs and somebody who's only job is making tea. The next one will be hold "
        "in march, and everyone are welcome to help. If you has tools that you no longer use, "
        "please leave them with the caretaker, who will keep them in the celler untill then.",
        "Add type hints and a docstring to each function, and give the whole file:\n\n"
        "def read_scores(path):\n    scores = {}\n    with open(path) as lines:\n"
        "        for line in lines:\n            name, score = line.split(',')\n"
        "            scores.setdefault(name, []).append(float(score))\n    return scores\n\n"
        "def averages(scores):\n"
        "    return {name: sum(s) / len(s) for name, s in scores.items()}\n\n"
        "def best(scores, count):\n    means = averages(scores)\n"
        "    return sorted(means, key=means.get, reverse=True)[:count]\n",
        "Rewrite this message as a polite, formal letter that keeps every detail:\n\n"
        "hi, the heating in flat 12 has been dead since tuesday and nobody picks up the phone. "
        "it's 11 degrees in the kids' room. the guy who came in october said the pump was about "
        "to go, and you never ordered one. i've bought two electric heaters for 85 pounds and i "
        "want that back. i'm home thursday after two or all day friday. also the light on the "
        "stairs is still out and my neighbour nearly fell. sort it this week or i'm calling the "
        "council. dana",
    ),
    "explanation": (
        "Explain in detail why the Earth has seasons, and why they are opposite in the two "
        "hemispheres.",
        "Explain step by step what happens between typing a web address and seeing the page.",
        "Explain to a beginner, in several paragraphs, how a central bank's interest rate affects "
        "prices, jobs and savings.",
    ),
    "chat": (
        "Tell me a long story about a lighthouse keeper who finds a door at the bottom of the sea.",
        "I just moved to a new town and know nobody. Give me ten ideas for my weekends, and say "
        "what you like about each.",
        "Imagine you run a tiny restaurant on a night train. Describe one memorable evening there "
        "in a few paragraphs.",
    ),
}


def by_turns(count=12):
    """`(kind, prompt)` pairs, the kinds taking turns, so that any four in a row cover them all."""
    rows = zip(*PROMPTS.values(), strict=True)
    return [pair for row in rows for pair in zip(PROMPTS, row, strict=True)][:count]


def long_prompt(tokens, count_tokens):
    """A prompt that `count_tokens` puts at exactly `tokens`."""
    notes = "\n\n".join(prompt for _, prompt in by_turns())
    text = "Summarise these requests.\n\n" + "\n\n".join([notes] * (1 + tokens // 500))
    end = bisect.bisect_left(range(len(text)), tokens, key=lambda end: count_tokens(text[:end]))
    for nearby in range(end, end + 40):
        if count_tokens(text[:nearby]) == tokens:
            return text[:nearby]
    raise ValueError(f"No cut of the text has {tokens} tokens.")
