"""The Python client, with asyncio. Usage: python client_async.py [HOST:PORT]"""

import asyncio
import sys

from splitserve.client import Client


async def main(client: Client) -> None:
    # Stream each token with its log-prob.
    async for result in client.generate("The capital of France is", max_tokens=4, logprobs=0):
        for token in result.outputs[0].logprobs_diff:
            print(token.token_id, round(token.logprob, 2))

    # Or await several requests, which run together.
    prompts = [f"The capital of {country} is" for country in ("France", "Italy")]
    requests = [client.generate(prompt, regex=" (Paris|Rome)") for prompt in prompts]
    for result in await asyncio.gather(*requests):
        print(result.outputs[0].text)


with Client(*sys.argv[1:]) as client:
    asyncio.run(main(client))
