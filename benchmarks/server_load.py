"""What eight clients gain over one, and a soak with mixed decoders, disconnects and bad requests. All on loopback.

python benchmarks/server_load.py clients MODEL [TOKENS [ROUNDS]]
python benchmarks/server_load.py soak MODEL [MINUTES]
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from serving import serving

CHAT = "/v1/chat/completions"
TOPICS = ("rivers", "bread", "chess", "volcanoes", "bicycles", "owls", "libraries", "tides")
DECODERS = {
    "default": [None],
    "diffusion": [{"type": "diffusion", "preset": preset} for preset in ("fast", "threshold", "exact")],
    "best_of": [{"type": "best_of", "n": 3, "scorer": scorer} for scorer in ("vote", "logprob", "self")],
    "beam": [{"type": "beam", "width": 2}, {"type": "beam", "width": 2, "scorer": "self"}],
    "speculative": [{"type": "speculative"}],
}
EXTRAS = [{}, {}, {"n": 2}, {"logprobs": True}, {"stop": "e"}, {"response_format": {"type": "json_object"}}]
MISTAKES = [{"max_tokens": 10**6}, {"messages": []}, {"presence_penalty": 1}, {"decoder": {"type": "?"}}, {"top_p": 7}]


def clients(server, tokens=128, rounds=3):
    """End to end, prefill included. Each round has new prompts, of which only the template's opening is cached."""

    def ask(prompt):
        body = server.post(
            CHAT, messages=[{"role": "user", "content": prompt}], max_tokens=int(tokens), ignore_eos=True
        )
        return body.json()["choices"][0]["message"]["content"]

    def timed(prompts):
        started = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            texts = list(pool.map(ask, prompts))
        return len(prompts) * int(tokens) / (time.perf_counter() - started), texts

    ask("Hello")
    alone, together = [], []
    for number in range(int(rounds)):
        prompts = [f"{topic.title()}: write essay {number} about them." for topic in TOPICS]
        rate, texts = timed(prompts)
        together.append(rate)
        rate, (text,) = timed([prompts[number % 8]])  # its cached prompt only favours the lone client
        alone.append(rate)
        assert text == texts[number % 8], "a client's text depends on the others"
    print(f"tokens/s: one {alone}, eight {together}: {median(together) / median(alone):.2f}x, with the same texts")


def soak(server, minutes=10):
    offered = server.http.get("/v1/models").json()["data"][0]["meta"]["decoders"]
    decoders, outcomes = [each for kind in offered for each in DECODERS[kind]], Counter()
    end = time.monotonic() + 60 * float(minutes)

    def client(seed):
        rng = random.Random(seed)
        while time.monotonic() < end:
            messages = [{"role": "user", "content": " ".join(rng.choices(TOPICS, k=rng.randint(1, 12)))}]
            body = {"messages": messages, "max_tokens": rng.randint(1, 32), "stream": rng.random() < 0.5}
            body |= {"decoder": rng.choice(decoders)} | rng.choice(MISTAKES if rng.random() < 0.2 else EXTRAS)
            content = json.dumps(body)[: -1 if rng.random() < 0.05 else None]
            try:
                patience = rng.uniform(0.001, 0.3) if rng.random() < 0.3 else 300
                with server.http.stream("POST", CHAT, content=content, timeout=patience) as response:
                    outcome = response.status_code
                    for line in response.iter_lines():
                        if line.startswith('data: {"error"') or (line.startswith("data") and rng.random() < 0.02):
                            outcome = "failed midway" if "error" in line[:14] else "left"
                            break
            except httpx.TimeoutException:
                outcome = "left"
            outcomes[outcome] += 1
            time.sleep(1 if outcome == 429 else rng.random() / 2)

    memory, waits = [], []
    with ThreadPoolExecutor(12) as pool:
        running = [pool.submit(client, seed) for seed in range(12)]
        while time.monotonic() < end:
            waits.append(server.http.get("/health").raise_for_status().elapsed.total_seconds())
            memory.append(server.metric("process_resident_memory_bytes") / 1e6)
            time.sleep(0.5)
    for each in running:
        each.result()
    for gauge in ("requests_running", "requests_queued", "kv_pages_used"):
        server.wait_for(f"tilefill_{gauge}", 0)
    fifth = len(memory) // 5
    print(f"outcomes: {dict(outcomes)}; every KV page is free or in the prefix cache")
    print(f"median MB in each fifth: {[round(median(memory[at * fifth :][:fifth])) for at in range(5)]}")
    print(f"/health answered {len(waits)} times, in at most {max(waits):.2f} s")
    assert outcomes.keys() <= {200, 400, 429, "left"} and not server.metric('tilefill_responses_total{status="500"}')


command, model, *arguments = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder, serving(Path(folder), model, "-c", 512, "--queue", 1) as server:
    {"clients": clients, "soak": soak}[command](server, *arguments)
