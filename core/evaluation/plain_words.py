"""What a candidate has lost, for a reader who does not know perplexity or KL."""

from kiln.core.evaluation.findings import FIXED, WITH_IMAGES, Findings


def losses(findings: Findings) -> list[str]:
    lines, comparison = [], findings.comparisons.get(FIXED)
    if comparison and (quality := comparison.quality):
        change = quality.perplexity_ratio - 1
        lines += [
            f"It would choose another next token than the original at {1 - quality.top1_agreement:.1%} of the "
            f"{quality.positions:,} places that were scored.",
            f"It finds that text {abs(change):.1%} {'harder' if change >= 0 else 'easier'} to predict.",
        ]
    if comparison and (greedy := comparison.greedy):
        same = round((1 - greedy.diverged.value) * greedy.continuations)
        lines.append(f"Of {greedy.continuations} short continuations, {same} are the original's word for word.")
    if (pictured := findings.comparisons.get(WITH_IMAGES[FIXED])) and (quality := pictured.quality):
        lines.append(f"In replies to images it would choose another next token at {1 - quality.top1_agreement:.1%}.")
    if generated := findings.generation.get(FIXED):
        other = 1 - generated.alone.top1_agreement.value
        lines.append(f"Of the {generated.alone.tokens:,} tokens that it wrote, the original would change {other:.1%}.")
    if cases := findings.cases:
        others = "".join(f", and the {role} {cases.right(role)}" for role in cases.marks if role != "candidate")
        lines.append(f"It gets {cases.right()} of your {len(cases.names)} cases right{others}.")
    for whose, tasks in (("original", findings.tasks), ("champion", findings.champion_tasks)):
        lines += [f"On {one.name} it scores {one.candidate:.1%}, and the {whose} {one.original:.1%}." for one in tasks]
    return lines
