"""The Python client, blocking. Usage: python client_sync.py [HOST:PORT]"""

import sys

from splitserve.client import Client

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

with Client(*sys.argv[1:]) as client:
    # Stream the text as it comes.
    for result in client.generate(QUESTION, max_tokens=16):
        print(result.outputs[0].text_diff, end="", flush=True)
    print()

    # Or wait for the end: here, of three beams.
    result = client.generate("The capital of Italy", beam_width=3, max_tokens=4).result(timeout=60)
    for output in result.outputs:
        print(f"{output.beam_score:.2f} {output.text!r}")

    # An aborted request keeps its tokens so far.
    result = client.generate("1, 2, 3,", max_tokens=1000)
    next(iter(result))
    result.abort()
    print(result.result().outputs[0].finish_reason)
