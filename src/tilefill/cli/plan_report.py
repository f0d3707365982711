"""A memory plan as figures, as words and as a picture."""

from itertools import accumulate
from pathlib import Path
from typing import Any

from tilefill.graph.arena import activation_arena
from tilefill.graph.residency import SLOTS, uses_of
from tilefill.loading.budget import MemoryPlan, usable_budget
from tilefill.plots import new_figure, save_figure
from tilefill.progress import size_text

_DRAWN_OPS = 16


def plan_fields(plan: MemoryPlan) -> dict[str, int]:
    needs, residency, arena = plan.needs, plan.residency, activation_arena(plan.needs.graph)
    return {
        "budget_bytes": plan.budget,
        "process_bytes": needs.process_bytes,
        "kv_bytes": needs.kv_bytes,
        "working_bytes": needs.working_bytes,
        "max_rows": needs.max_rows,
        "arena_bytes": 4 * needs.max_rows * arena.size,
        "live_activation_bytes": 4 * needs.max_rows * arena.most_alive,
        "resident_bytes": residency.resident_bytes,
        "slot_bytes": residency.slot_bytes,
        "staged_bytes": residency.staged_bytes,
        "moved_bytes_per_pass": residency.staged_bytes,
        "transfers": len(residency.transfers),
        "smallest_budget_bytes": usable_budget(plan.smallest_budget),
        "unstaged_budget_bytes": usable_budget(plan.unstaged_budget),
    }


def plan_in_words(fields: dict[str, Any]) -> dict[str, object]:
    size = {name.removesuffix("_bytes"): size_text(value) for name, value in fields.items()}
    staged = f"{size['staged']}, through {SLOTS} slots of {size['slot']}" if fields["transfers"] else "none"
    return {
        "Budget": size["budget"],
        "  Process": f"{size['process']} for Python and the tokenizer",
        "  KV pages": size["kv"],
        "  Working": f"{size['working']} for up to {fields['max_rows']} rows; the activation arena is {size['arena']}",
        "  Resident": size["resident"],
        "  Staged": staged,
        "Moved a pass": f"{size['staged']} in {fields['transfers']} transfers" if fields["transfers"] else "nothing",
        "Smallest budget": f"{fields['smallest_budget_bytes'] // 10**6}MB; "
        f"{fields['unstaged_budget_bytes'] // 10**6}MB needs no staging",
    }


def draw_plan(plan: MemoryPlan, path: Path) -> None:
    needs, residency = plan.needs, plan.residency
    figure = new_figure(f"{needs.source.name} at {needs.source.quant} under {size_text(plan.budget)}", 12, 5.5)
    whole, detail = figure.subplots(1, 2, width_ratios=(2, 1))
    work = list(accumulate((use.seconds for use in uses_of(needs.graph)), initial=0.0))
    time, top = [100 * done / work[-1] for done in work], 0.0
    regions = {
        "process": needs.process_bytes,
        "KV pages": needs.kv_bytes,
        "activations and scratch": needs.working_bytes,
        "resident weights": residency.resident_bytes,
    }
    for colour, (label, size) in enumerate(regions.items()):
        whole.axhspan(top, top := top + size / 1e6, color=f"C{colour}", alpha=0.45, linewidth=0, label=label)
    for number, (ops, _, size) in enumerate(residency.transfers):
        slot = (top + number % SLOTS * residency.slot_bytes / 1e6, size / 1e6)
        freed = time[residency.transfers[number - SLOTS].ops.stop] if number >= SLOTS else 0
        labels = (None, None) if number else ("slot: may be filling", "slot: in use")
        whole.broken_barh([(freed, time[ops.start] - freed)], slot, color="C4", alpha=0.25, label=labels[0])
        whole.broken_barh([(time[ops.start], time[ops.stop] - time[ops.start])], slot, color="C4", label=labels[1])
    whole.axhline(plan.budget / 1e6, color="black", linestyle=":", label="budget")
    whole.set(title="The process", xlabel="% of a pass's multiply-adds", ylabel="address, MB", xlim=(0, 100))
    whole.set_ylim(0, 1.03 * min(plan.budget, 2 * (needs.fixed_bytes + residency.size)) / 1e6)

    arena, megabytes = activation_arena(needs.graph), 4 * needs.max_rows / 1e6
    for colour, (name, (size, alive)) in enumerate(arena.lifetimes.items()):
        spans = [(op, 1) for op in alive if op < _DRAWN_OPS]
        detail.broken_barh(
            spans, (arena.offsets[name] * megabytes, size * megabytes), color=f"C{colour + 5}", label=name
        )
    detail.set(
        title="The activation arena", xlabel="the first ops", xticks=range(0, _DRAWN_OPS + 1, 4), ylabel="address, MB"
    )
    for axes in (whole, detail):
        axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=4)
    save_figure(figure, path)
