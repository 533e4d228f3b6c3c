"""Stage `register`: make a bundle that passed the gate the champion."""

import logging

from kiln.tasks.plan import Plan
from kiln.tasks.prepare import Bundle
from kiln.tasks.registry import Release, find_version, is_whole_here, promote
from kiln.tasks.run import current_run
from kiln.tasks.stage import stage

log = logging.getLogger(__name__)


@stage("register")
def register_champion(plan: Plan, bundle: Bundle) -> Release:
    assert plan.engine, "a plan that serves has an engine"
    run = current_run()
    client = run.tracker.client
    tags = {
        "kiln.build_key": bundle.manifest.build_key,
        "kiln.model": plan.source.model,
        "kiln.target": plan.scheme.target,
        "kiln.backend": plan.backend,
        "kiln.engine": plan.engine.software,
    }
    champion = find_version(client, plan.name)
    if champion and tags.items() <= champion.tags.items() and is_whole_here(client, champion):
        run.cached, release = True, Release(plan.name, int(champion.version))
    else:
        if champion and not plan.recipe.name and champion.tags.get("kiln.model") != plan.source.model:
            earlier = champion.tags.get("kiln.model")
            log.warning("%s was made from %s until now. Use --name to keep two models apart.", plan.name, earlier)
        run.progress(0, 0, "copying the bundle to the registry")
        release = promote(run.tracker, plan.name, bundle.folder, tags)
    run.tracker.tags({"kiln.model_version": release.version})
    return release
