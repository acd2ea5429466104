"""Synthetic conversations, and logs that repeat each one up to every request."""


def make_exchanges(number, turn_count=3):
    """Return the (question, answer) pairs of the conversation `number`."""
    return [(f"ask {number} {index}", f"answer {number} {index}") for index in range(turn_count)]


def make_record(exchanges, system=None, **columns):
    messages = [{"role": "system", "content": system}] if system else []
    for question, answer in exchanges:
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    return {"messages": messages, **columns}


def make_request_log(numbers, greeting=(), turn_count=3):
    """Return a record for each prefix of each conversation, which starts with `greeting`."""
    conversations = ([*greeting, *make_exchanges(number, turn_count)] for number in numbers)
    return [
        make_record(exchanges[:end])
        for exchanges in conversations
        for end in range(1, len(exchanges) + 1)
    ]


POLITE, RUDE = "Sorry about that", "Go away"


def make_complaints(count, polite_reward=1, rude_reward=0):
    """Return one-turn records, of which two thirds have the response `RUDE`."""
    outcomes = [(POLITE, polite_reward), (RUDE, rude_reward), (RUDE, rude_reward)]
    return [
        make_record([(f"Order {number} is late", response)], reward=reward)
        for number in range(count)
        for response, reward in [outcomes[number % 3]]
    ]
