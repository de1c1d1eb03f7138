"""Real text: the example that a model is compiled on, and what it is then checked with."""

SENTENCES = (
    "Maria Silva flew from Lisbon to Toronto on Monday to meet the board of Siemens.",
    "What a wonderful film!",
    "The soup was cold, the waiter was rude, and we will not be coming back.",
    "How many people live in Berlin?",
    "Berlin has about 3.7 million inhabitants, which makes it the largest city in Germany.",
    "Ein Café am Fluss, 東京, и всё 🙂",
    "no",
)
# The last is longer than most models read, so it shows where they truncate.
TEXTS = (*SENTENCES, " ".join(SENTENCES * 6))
QUERY = SENTENCES[3]
PAIRS = tuple((QUERY, each) for each in TEXTS)
