//! The [`Engine`] owns the state, the outbox and the controllers, and only dispatches: each input and each task goes to
//! the controller whose job it is.

use std::collections::BTreeMap;

use joiner_api::{ProviderInfo, Time};
use joiner_model::{Kind, KnownObjects};

use crate::actions::catalogs::rebuild_overlays;
use crate::actions::observe::{observe_change, observe_list, observe_removal, observe_watch};
use crate::actions::writes::{conclude_refresh, conclude_write, emit_if_done};
use crate::cloud::{CloudReply, CloudResult};
use crate::controllers::deletion_costs::DeletionCostController;
use crate::controllers::disruption::{DisruptionController, surge_checks};
use crate::controllers::garbage_collection::GarbageCollector;
use crate::controllers::instances::InstanceController;
use crate::controllers::interruption::InterruptionController;
use crate::controllers::launch::LaunchController;
use crate::controllers::leases::LeaseCollector;
use crate::controllers::lifecycle::LifecycleController;
use crate::controllers::polls::PollController;
use crate::controllers::provisioning::ProvisioningController;
use crate::controllers::provisioning_requests::ProvisioningRequestController;
use crate::controllers::reboot::RebootController;
use crate::controllers::rollouts::RolloutController;
use crate::controllers::steering::SteeringController;
use crate::controllers::termination::TerminationController;
use crate::controllers::zonal_shifts::ZonalShiftController;
use crate::controllers::{
    buffers, classes, garbage_collection, interruption, invalid_input, launch, lifecycle, node_taints, overlays, pools,
    provisioning, repair, static_pools, steering, termination,
};
use crate::outbox::Outbox;
use crate::outbox::pending::{CloudPending, KubePending, Pending, SolverPending, WritePurpose};
use crate::outbox::queue::{Task, Topic};
use crate::protocol::{Answer, Effect, Input, KubeReply, Reply};
use crate::settings::Settings;
use crate::state::State;
use crate::view::gauges::Gauges;

pub struct Engine {
    state: State,
    out: Outbox,
    provisioning: ProvisioningController,
    provisioning_requests: ProvisioningRequestController,
    steering: SteeringController,
    launch: LaunchController,
    lifecycle: LifecycleController,
    disruption: DisruptionController,
    rollouts: RolloutController,
    reboot: RebootController,
    deletion_costs: DeletionCostController,
    termination: TerminationController,
    instances: InstanceController,
    interruption: InterruptionController,
    zonal_shifts: ZonalShiftController,
    polls: PollController,
    garbage_collection: GarbageCollector,
    leases: LeaseCollector,
    /// How often each controller's tasks have run since this was last taken.
    runs: BTreeMap<&'static str, u64>,
}

impl Engine {
    /// The `seed` makes claim names and launch tokens, so no two engines may share one.
    pub fn new(settings: Settings, now: Time, seed: u64) -> Self {
        let mut out = Outbox::new(&settings, now, seed);
        for task in [Task::Steer, Task::CollectGarbage, Task::Disrupt].into_iter().chain(Topic::ALL.map(Task::Poll)) {
            out.enqueue(task);
        }
        if settings.manages_deletion_costs {
            out.enqueue(Task::DeletionCosts);
        }
        Self {
            state: State::new(settings, now),
            out,
            provisioning: ProvisioningController::default(),
            provisioning_requests: ProvisioningRequestController::default(),
            steering: SteeringController::default(),
            launch: LaunchController::default(),
            lifecycle: LifecycleController::default(),
            disruption: DisruptionController::default(),
            rollouts: RolloutController::default(),
            reboot: RebootController::default(),
            deletion_costs: DeletionCostController::default(),
            termination: TerminationController::default(),
            instances: InstanceController::default(),
            interruption: InterruptionController::default(),
            zonal_shifts: ZonalShiftController::default(),
            polls: PollController::default(),
            garbage_collection: GarbageCollector::default(),
            leases: LeaseCollector::default(),
            runs: BTreeMap::new(),
        }
    }

    pub fn provider(&self) -> &'static ProviderInfo {
        self.state.provider()
    }

    /// Whether every kind has been listed. Until then the engine does nothing.
    pub fn is_synced(&self) -> bool {
        self.state.watches.is_synced()
    }

    /// Why the cloud cannot be used, if that is so for every class.
    pub fn cloud_problem(&self) -> Option<&str> {
        self.state.view().cloud_problem()
    }

    /// What a driver may use again as it lists the kind.
    pub fn known_objects(&self, kind: Kind) -> KnownObjects {
        let cluster = &self.state.cluster;
        match kind {
            Kind::Pod => KnownObjects::Pods(cluster.pods().clone()),
            Kind::Node => KnownObjects::Nodes(cluster.nodes().to_hash_map()),
            Kind::NodeClaim => KnownObjects::Claims(cluster.claims().to_hash_map()),
            _ => KnownObjects::None,
        }
    }

    pub fn pod_count(&self) -> usize {
        self.state.cluster.pods().len()
    }

    pub fn gauges(&self, gauge: Gauges) {
        self.state.view().gauges(gauge);
    }

    /// How often the tasks of each of Karpenter's controllers have run since the last call.
    pub fn take_runs(&mut self) -> BTreeMap<&'static str, u64> {
        std::mem::take(&mut self.runs)
    }

    /// Prepares for the end of the process: no new plan or command is begun, and the nodes that are held are opened.
    pub fn stop(&mut self) {
        self.state.is_stopping = true;
        for node in self.state.cluster.nodes().values() {
            self.out.enqueue(Task::node(node));
        }
    }

    /// Whether, after [`Engine::stop`], no launch is half done and no node is held.
    pub fn is_stopped(&self) -> bool {
        self.state.is_stopping && self.state.view().is_safe_to_exit()
    }

    pub fn handle(&mut self, now: Time, input: Input) {
        self.set_time(now);
        let (state, out) = (&mut self.state, &mut self.out);
        match input {
            Input::Listing(kind) => state.watches.begin_list(kind),
            Input::Listed(kind, objects) => observe_list(kind, objects, state, out),
            Input::Changed(kind, key, object) => observe_change(kind, &key, object, state, out),
            Input::Removed(kind, key, version) => observe_removal(kind, &key, version, state, out),
            Input::Unwatched(kind, is_broken) => observe_watch(kind, is_broken, state, out),
            Input::Replied(id, reply) => match (out.take_pending(id), reply) {
                (Some(Pending::Kube(pending)), Reply::Kube(reply)) => self.on_kube_reply(pending, reply),
                (Some(Pending::Cloud(pending)), Reply::Cloud(result)) => self.on_cloud_reply(pending, result),
                (Some(Pending::Solver(pending)), Reply::Solved(result)) => self.on_solver_reply(pending, result.0),
                _ => {}
            },
        }
    }

    /// Runs what is due. Returns the effects, and when to call again if nothing happens before.
    pub fn poll(&mut self, now: Time) -> (Vec<Effect>, Option<Time>) {
        self.set_time(now);
        if !self.is_synced() {
            return (Vec::new(), None);
        }
        self.out.queue().fire_timers(self.state.now);
        while let Some(task) = self.out.queue().pop() {
            let controller = task.karpenter_controller();
            let first_effect = self.out.effect_count();
            *self.runs.entry(controller).or_default() += 1;
            if self.state.supply.overlays.is_stale() {
                rebuild_overlays(&mut self.state, &mut self.out);
            }
            self.run(task);
            self.out.attribute_reports(first_effect, controller);
        }
        (self.out.take_effects(), self.out.queue().next_timer())
    }

    /// The engine's clock never goes back.
    fn set_time(&mut self, now: Time) {
        self.state.now = self.state.now.max(now);
        self.out.set_time(self.state.now);
    }

    fn run(&mut self, task: Task) {
        let (state, out) = (&mut self.state, &mut self.out);
        if state.settings.is_shadow && !task.runs_in_shadow() || state.is_stopping && task.makes_plans() {
            return;
        }
        match task {
            Task::RetryPool(pool) => {
                self.launch.end_backoffs(pool.name(), state.now);
                self.termination.retry_surges();
            }
            Task::RetryWrite(kind, key) => out.retry_write(kind, &key, state.view()),
            Task::Class(key) => classes::reconcile(&key, state, out),
            Task::Options => invalid_input::report_cluster_options(state.view(), out),
            Task::Overlay(key) => overlays::reconcile(&key, state.view(), out),
            Task::Buffer(key) => buffers::reconcile(&key, state, out),
            Task::ProvisioningRequest(key) => self.provisioning_requests.reconcile(&key, state, out),
            Task::Unreadable => invalid_input::report_unreadable(state.view(), out),
            Task::Claim(key) => {
                self.lifecycle.reconcile(&key, state, out);
                self.reboot.reconcile(&key, state, out);
                self.termination.reconcile_claim(&key, state, out);
            }
            Task::Node(key) => {
                repair::reconcile(&key, state.view(), out);
                node_taints::reconcile(&key, state, out);
                self.termination.reconcile_node(&key, state, out);
            }
            Task::Corrections(key) => pools::review_corrections(&key, state, out),
            Task::Pool(key) => {
                pools::retry_if_asked(&key, state, out);
                static_pools::reconcile(&key, state, out);
                self.rollouts.reconcile(&key, state, out);
                pools::reconcile(&key, state, out);
            }
            Task::UnknownFields(kind, key) => invalid_input::report_unknown_fields(kind, &key, state.view(), out),
            Task::ExpireShifts => self.zonal_shifts.expire(state, out),
            Task::Poll(topic) => self.polls.ask(topic, state.view(), out),
            Task::Acknowledge => self.interruption.acknowledge(state.view(), out),
            Task::Exclusions => pools::expire_exclusions(state, out),
            Task::Launch => self.launch.reconcile(state, out),
            Task::Steer => self.steering.reconcile(state, out),
            Task::PlanRequests => self.provisioning_requests.planner.plan_next(state.view(), out),
            Task::Provision => self.provisioning.reconcile(state, out),
            Task::PlaceUnits => buffers::place_units(state.view(), out),
            Task::ReadInstances => self.instances.reconcile(state, out),
            Task::CollectGarbage => self.garbage_collection.reconcile(state.view(), out),
            Task::Lease(node) => self.leases.collect(&node, state.view(), out),
            Task::Disrupt => self.disruption.reconcile(state, out),
            Task::DeletionCosts => self.deletion_costs.reconcile(state, out),
        }
    }

    fn on_kube_reply(&mut self, pending: KubePending, reply: KubeReply) {
        let (state, out) = (&mut self.state, &mut self.out);
        match pending {
            KubePending::Write(object, purpose) => {
                conclude_write(&object, &purpose, &reply, state, out);
                match purpose {
                    WritePurpose::Plain { on_success } => emit_if_done(on_success, &reply, out),
                    WritePurpose::CreateClaim { draft } => lifecycle::creation::on_reply(&draft, &reply, state, out),
                    WritePurpose::Nominate => steering::nominations::on_reply(&reply, state, out),
                    WritePurpose::Evict { pod, reason } => termination::drain::on_eviction(&pod, &reason, &reply, out),
                    WritePurpose::DeletionCost => self.deletion_costs.on_reply(&reply, state.now, out),
                    WritePurpose::ReleasePod => self.termination.on_pod_released(&reply, state.now, out),
                }
            }
            KubePending::Refresh(object) => conclude_refresh(&object, &reply, state, out),
            KubePending::BufferWorkload { buffer, workload } => {
                buffers::on_workload(&buffer, workload, reply, state, out)
            }
            KubePending::SteeringAccess => self.steering.on_access(&reply, state, out),
            KubePending::PodsForCommand { command, node, asked_at } => {
                self.disruption.on_pods(command, &node, asked_at, reply, state, out)
            }
            KubePending::PodsForDrain { node, deadline } => {
                self.termination.on_pods(node, deadline, &reply, state.view(), out)
            }
            KubePending::NodesForTermination => self.termination.on_nodes(&reply, state.view(), out),
            KubePending::SurgeOwner { path } => self.termination.on_surge_owner(&path, reply, state.now, out),
            KubePending::SurgeCheckDeployment { replica_set, pod } => {
                surge_checks::on_deployment(replica_set, &pod, &reply, state, out)
            }
            KubePending::SurgeCheckPatch { replica_set } => surge_checks::on_patch(&replica_set, &reply, state, out),
            KubePending::ClaimsForOrphans(orphans) => {
                garbage_collection::on_claims(&orphans, &reply, state.view(), out)
            }
            KubePending::NodesForOrphans(orphans) => garbage_collection::on_nodes(&orphans, &reply, state, out),
            KubePending::LeaseDeletion => self.leases.on_reply(&reply, out),
        }
    }

    fn on_cloud_reply(&mut self, pending: CloudPending, result: CloudResult) {
        let (state, out) = (&mut self.state, &mut self.out);
        match pending {
            CloudPending::Class(request) => classes::on_reply(&request, result, state, out),
            CloudPending::Attempt { token, asked_at } => self.launch.on_reply(&token, asked_at, result, state, out),
            CloudPending::DryRun(request) => launch::dry_runs::on_reply(&request, result, state, out),
            CloudPending::Tag { claim } => self.lifecycle.on_tagged(claim, &result, out),
            CloudPending::Reboot { claim, first_sent } => {
                self.reboot.on_reply(claim, first_sent, result, state.now, out)
            }
            CloudPending::InstanceStates { queries, asked_at } => {
                self.instances.on_reply(&queries, asked_at, result, state, out)
            }
            CloudPending::InstanceList { asked_at } => {
                self.garbage_collection.on_instances(asked_at, result, state, out)
            }
            CloudPending::Acknowledge { messages } => interruption::on_acknowledged(messages, result, out),
            CloudPending::Poll { topic, asked_at } => {
                self.polls.on_reply(topic, asked_at, &result, state.view(), out);
                match result {
                    Ok(CloudReply::Messages(messages)) => self.interruption.on_messages(messages, state, out),
                    Ok(CloudReply::Notices(notices)) => self.interruption.on_status_checks(notices, state, out),
                    Ok(CloudReply::ShiftedZones(zones)) => self.zonal_shifts.on_zones(zones, state, out),
                    _ => {}
                }
            }
        }
    }

    fn on_solver_reply(&mut self, pending: SolverPending, answer: Answer) {
        let (state, out) = (&mut self.state, &mut self.out);
        match pending {
            SolverPending::Provisioning { epoch, began } => provisioning::on_plan(&epoch, began, answer, state, out),
            SolverPending::ShadowProvisioning => self.provisioning.on_shadow_plan(answer, state, out),
            SolverPending::Buffers { epoch, units } => buffers::on_plan(&epoch, &units, answer, state, out),
            SolverPending::Booking { epoch, request, unplaced } => {
                self.provisioning_requests.planner.on_plan(&epoch, &request, &unplaced, answer, state, out)
            }
            SolverPending::Consolidation(request) => self.disruption.on_proposal(request, answer, state, out),
            SolverPending::Repair(request) => self.disruption.on_repair_proposal(&request, answer, state, out),
            SolverPending::TerminateFirst(request, reason) => {
                self.disruption.on_terminate_first_proposal(&request, reason, answer, state, out)
            }
            SolverPending::ShadowConsolidation => self.disruption.on_shadow_proposal(answer, state, out),
            SolverPending::RoomCheck { commands } => self.disruption.on_room_check(&commands, &answer, state, out),
        }
    }
}
