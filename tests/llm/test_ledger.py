import asyncio

from clawloop import LLMClientConfig
from clawloop.config.budget import BudgetConfig
from clawloop.core.errors import BudgetExhausted
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger


def test_concurrent_calls_beyond_the_budget_are_never_sent(model_server):
    server = model_server(lambda body: "Hi")

    async def main():
        ledger = Ledger(BudgetConfig(max_calls=3))
        async with open_clients({"task": LLMClientConfig(**server.client())}, ledger) as clients:
            calls = [clients["task"].chat([{"role": "user", "content": "Hi"}]) for _ in range(8)]
            return await asyncio.gather(*calls, return_exceptions=True)

    refused = [reply for reply in asyncio.run(main()) if isinstance(reply, BudgetExhausted)]
    assert (len(server.bodies), len(refused)) == (3, 5)
