"""Every kind of step that a back end must run."""

from synthetic import logits_step, random_tokens, tree_step

from tilefill.step import Fork, Truncate

TOKENS = random_tokens(75)
BLOCK_ENDS = [min(75, (row // 12 + 1) * 12) for row in range(75)]
STEPS = {
    "causal": [logits_step(TOKENS[:70]), logits_step(TOKENS[70:71], 70), logits_step(TOKENS[71:], 71)],
    "bidirectional": [logits_step(TOKENS, visible=75), logits_step(TOKENS[:9], 28, visible=75)],
    "block-causal": [logits_step(TOKENS, visible=BLOCK_ENDS)],
    "tree": [logits_step(TOKENS[:29]), tree_step(TOKENS[29:38], [-1, -1, 0, 1, 1, 3, 2, 5, 7], 29)[0]],
    "forks": [
        logits_step(TOKENS[:40]),
        [logits_step(TOKENS[40:45], 40), logits_step(TOKENS[50:53], 40, sequence=1, edits=[Fork(0, 1)])],
        logits_step(TOKENS[60:], 20, sequence=2, edits=[Fork(1, 2), Truncate(2, 20)]),
        logits_step(TOKENS[:2], 43, sequence=1),
    ],
}
