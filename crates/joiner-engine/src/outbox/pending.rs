//! Remembers what each request that awaits its reply was for. `Engine::handle` hands the reply to the controller that
//! asked.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{DisruptionReason, NodeClaim, ProvisioningRequest, ScalableRef, Time};
use joiner_model::{Key, Kind, OfferingKey, Pod};

use crate::cloud::{Instance, InstanceQuery};
use crate::outbox::queue::Topic;
use crate::protocol::Effect;
use crate::state::in_flight::removals::CommandId;
use crate::state::supply::exclusions::dry_runs::DryRunKind;
use crate::view::snapshot::PlanEpoch;

#[derive(Debug)]
pub enum Pending {
    Kube(KubePending),
    Cloud(CloudPending),
    Solver(SolverPending),
}

#[derive(Debug)]
pub enum KubePending {
    Write(ObjectVersion, WritePurpose),
    /// An object is read because the watch is slow to bring it.
    Refresh(ObjectVersion),
    /// The workload that a buffer refers to is read for its pod template.
    BufferWorkload {
        buffer: Key,
        workload: ScalableRef,
    },
    /// Whether the role may nominate pods.
    SteeringAccess,
    /// A node's pods are read before a command deletes its claim.
    PodsForCommand {
        command: CommandId,
        node: Key,
        asked_at: Time,
    },
    /// A node's pods are read before its drain counts as done.
    PodsForDrain {
        node: Key,
        deadline: Option<Time>,
    },
    /// All nodes are read before an instance is terminated without a drain.
    NodesForTermination,
    /// A Deployment or a ReplicaSet is read for a surge.
    SurgeOwner {
        path: String,
    },
    /// A Deployment is read to see whether this pod of it could surge.
    SurgeCheckDeployment {
        replica_set: Key,
        pod: Arc<Pod>,
    },
    /// A pod is patched with no change, to see whether the role would allow its surge.
    SurgeCheckPatch {
        replica_set: Key,
    },
    /// All claims are read before these instances count as orphans.
    ClaimsForOrphans(Vec<Instance>),
    /// All nodes are read before the orphans with these provider IDs are terminated.
    NodesForOrphans(Vec<String>),
    LeaseDeletion,
}

/// An object, and the resource version that Joiner knew when it made a request about it.
#[derive(Debug)]
pub struct ObjectVersion {
    pub kind: Kind,
    pub key: Key,
    pub version: Option<u64>,
}

#[derive(Debug)]
pub enum WritePurpose {
    /// Nothing follows but these reports and samples, if the write succeeds.
    Plain {
        on_success: Vec<Effect>,
    },
    CreateClaim {
        draft: Arc<NodeClaim>,
    },
    Nominate,
    Evict {
        pod: Arc<Pod>,
        reason: String,
    },
    /// A pod leaves its ReplicaSet, for a surge.
    ReleasePod,
    DeletionCost,
}

#[derive(Debug)]
pub enum CloudPending {
    Class(ClassRequest),
    /// The call belongs to the launch attempt with this token.
    Attempt {
        token: String,
        asked_at: Time,
    },
    DryRun(DryRunRequest),
    Tag {
        claim: Key,
    },
    Reboot {
        claim: Key,
        /// When the first of the calls for this reboot was sent.
        first_sent: Time,
    },
    InstanceStates {
        queries: Vec<InstanceQuery>,
        asked_at: Time,
    },
    InstanceList {
        asked_at: Time,
    },
    Poll {
        topic: Topic,
        asked_at: Time,
    },
    Acknowledge {
        messages: usize,
    },
}

#[derive(Debug)]
pub struct ClassRequest {
    pub key: Key,
    pub uid: String,
    pub generation: i64,
    pub asked_at: Time,
}

#[derive(Debug)]
pub struct DryRunRequest {
    pub pool: Key,
    pub machine: OfferingKey,
    pub kind: DryRunKind,
}

#[derive(Debug)]
pub enum SolverPending {
    Provisioning {
        epoch: PlanEpoch,
        began: Time,
    },
    ShadowProvisioning,
    Buffers {
        epoch: PlanEpoch,
        units: Vec<Arc<Pod>>,
    },
    /// Where the pods of a ProvisioningRequest can go. `unplaced` has the pod set of each.
    Booking {
        epoch: PlanEpoch,
        request: Arc<ProvisioningRequest>,
        unplaced: Vec<usize>,
    },
    Consolidation(SearchRequest),
    /// Where the pods of unhealthy nodes can go.
    Repair(SearchRequest),
    /// Where the pods of nodes could go, if those gave up their places in reservations.
    TerminateFirst(SearchRequest, DisruptionReason),
    ShadowConsolidation,
    /// Whether the pods of some commands still have room. Each pod of the snapshot has its command here.
    RoomCheck {
        commands: Vec<CommandId>,
    },
}

#[derive(Debug)]
pub struct SearchRequest {
    pub epoch: PlanEpoch,
    pub began: Time,
    /// The count of room changes when it began.
    pub room_changes: u64,
    /// The claim of each candidate.
    pub claims: Vec<Key>,
    /// The empty claims that must wait before they go. They took no part in the search.
    pub empty: BTreeSet<Key>,
    /// A digest of what the search was given, so that one which finds nothing is not repeated.
    pub digest: u64,
}
