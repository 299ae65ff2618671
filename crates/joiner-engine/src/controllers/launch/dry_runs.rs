//! Sends the dry runs that follow a denial. They tell a policy on instance sizes from one on families, and show when a
//! policy has gone. `state::supply::exclusions::dry_runs` keeps their times, and learns from their answers.

use joiner_model::{Key, OfferingId};

use crate::cloud::{CloudCall, CloudResult, LaunchSpec};
use crate::outbox::Outbox;
use crate::outbox::pending::{CloudPending, DryRunRequest};
use crate::outbox::queue::Task;
use crate::state::State;
use crate::state::supply::exclusions::Exclusions;
use crate::state::supply::exclusions::denials::Denials;
use crate::state::supply::exclusions::dry_runs::DryRunKind;
use crate::view::View;

pub fn send_dry_runs(state: &mut State, out: &mut Outbox) {
    for pool in state.supply.pools().keys().cloned().collect::<Vec<Key>>() {
        let not_before = state.supply.pool(pool.name()).and_then(|pool| pool.exclusions.dry_runs.not_before());
        if not_before.is_some_and(|when| !out.wait_until(when, Task::Launch)) {
            send_dry_run(pool, state, out);
        }
    }
}

fn send_dry_run(pool: Key, state: &mut State, out: &mut Outbox) {
    let exclusions = &mut state.supply.pool_mut(pool.name()).exclusions;
    let mut recheck = None;
    if let Some(denied) = denials_of(exclusions).and_then(Denials::first_denied).map(str::to_owned)
        && !out.wait_until(exclusions.dry_runs.next_recheck(), Task::Launch)
    {
        exclusions.dry_runs.note_recheck(state.now);
        recheck = dry_run_spec(&pool, Some(&denied), state.view());
    }
    let kind = if recheck.is_some() { DryRunKind::Recheck } else { DryRunKind::Probe };
    let Some(spec) = recheck.or_else(|| dry_run_spec(&pool, None, state.view())) else { return };
    state.supply.pool_mut(pool.name()).exclusions.dry_runs.note_request();
    let request = DryRunRequest { pool, machine: spec.machines[0].clone(), kind };
    out.ask_cloud(CloudCall::Probe(Box::new(spec)), CloudPending::DryRun(request));
}

/// Returns the denials for the capacity type of the launch that was last denied.
fn denials_of(exclusions: &Exclusions) -> Option<&Denials> {
    exclusions.denials(exclusions.dry_runs.denied_launch()?.machines.first()?.capacity_type)
}

/// Describes a dry run of this instance type, or else of the one that would tell the most.
fn dry_run_spec(pool: &Key, instance_type: Option<&str>, view: View) -> Option<LaunchSpec> {
    let exclusions = &view.supply.pool(pool.name())?.exclusions;
    let denied = exclusions.dry_runs.denied_launch()?;
    let capacity_type = denied.machines.first()?.capacity_type;
    let catalog = view.usable_class(&denied.class.metadata.name).ok()?.catalog;
    let mut offerings: Vec<OfferingId> =
        catalog.meeting(&view.cluster.pools().get(pool)?.spec.template.spec.requirements).ones().collect();
    offerings.retain(|id| catalog.offerings[*id].capacity_type == capacity_type);
    offerings.dedup_by_key(|id| catalog.offerings[*id].instance_type);
    offerings.sort_by(|a, b| catalog.offerings[*a].price.total_cmp(&catalog.offerings[*b].price));
    let name = |id: &OfferingId| catalog.instance_type(*id).name.as_str();
    let chosen = instance_type.or_else(|| denials_of(exclusions)?.next_probe(offerings.iter().map(name)))?;
    let machine = catalog.offering_key(*offerings.iter().find(|id| name(id) == chosen)?);
    Some(LaunchSpec { machines: vec![machine], ..denied.clone() })
}

pub fn on_reply(request: &DryRunRequest, result: CloudResult, state: &mut State, out: &mut Outbox) {
    let outcome = result.map(drop).map_err(|error| error.failure.cause);
    let exclusions = &mut state.supply.pool_mut(request.pool.name()).exclusions;
    exclusions.learn_from_dry_run(state.now, request.kind, &request.machine, outcome, &state.settings);
    out.exclusions_changed(request.pool.name());
    out.provision_at_once();
}
