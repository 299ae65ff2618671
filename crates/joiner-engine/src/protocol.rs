//! Defines what passes between the engine and its driver. The calls to the cloud are in `cloud`.

use std::sync::Arc;

use joiner_api::{NodeClaim, keys};
use joiner_model::{Key, Kind, Object, Plan, Snapshot};
use joiner_solver::{ConsolidationInput, Options, Proposal};
use serde_json::{Value, json};

use crate::cloud::{CloudCall, CloudResult};
use crate::report::{Report, Sample};

/// Pairs a reply with its request. Every request must get exactly one reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

#[derive(Debug)]
pub enum Input {
    /// A consistent list of this kind is about to be requested.
    Listing(Kind),
    /// The list has come, and replaces all that was known of the kind.
    Listed(Kind, Vec<(Key, Object)>),
    Changed(Kind, Key, Object),
    /// An object was removed at this resource version.
    Removed(Kind, Key, u64),
    /// Whether the watch of this kind is broken, so that what is known of the kind may be stale.
    Unwatched(Kind, bool),
    Replied(RequestId, Reply),
}

/// What the engine asks its driver to do. An effect with a [`RequestId`] is answered by an [`Input::Replied`].
#[derive(Debug)]
pub enum Effect {
    Kube(RequestId, KubeCall),
    Cloud(RequestId, CloudCall),
    Solve(RequestId, SolverJob),
    /// The report is boxed, since a large plan makes effects by the hundred thousand.
    Report(Box<Report>),
    Record(Sample),
}

#[derive(Debug)]
pub enum Reply {
    Kube(KubeReply),
    Cloud(CloudResult),
    Solved(SolverResult),
}

#[derive(Clone, Debug)]
pub enum KubeCall {
    Get {
        kind: Kind,
        key: Key,
    },
    /// Makes a consistent read. With a `node`, only the pods on that node are listed.
    List {
        kind: Kind,
        node: Option<Key>,
    },
    CreateClaim(NewClaim),
    /// A JSON merge patch, of the object or of its status. It names the resource version that it is based on.
    Patch {
        kind: Kind,
        key: Key,
        status: bool,
        body: Value,
    },
    Delete {
        kind: Kind,
        key: Key,
        uid: String,
        grace_seconds: Option<i64>,
    },
    Evict {
        key: Key,
        uid: String,
        /// If this is given, a pod that has changed since is not evicted.
        resource_version: Option<String>,
    },
    /// Reads any object by its path. Answered by [`KubeReply::Document`].
    Read(String),
    /// Reads the pod template and the size of a workload of the group `apps`.
    ReadTemplate {
        plural: String,
        key: Key,
    },
    /// Deletes any object by its path.
    Remove(String),
    /// Asks whether the role may patch `pods/status`. The reply is `Done` if so, and a 403 if not.
    MaySteer,
}

/// A claim that is to be created. A large plan has thousands waiting, so each becomes JSON only as it is sent.
#[derive(Clone, Debug)]
pub struct NewClaim(pub Arc<NodeClaim>);

impl NewClaim {
    pub fn key(&self) -> Key {
        Key::from(&self.0.metadata)
    }

    pub fn body(&self) -> Value {
        json!({"apiVersion": keys::API_VERSION, "kind": "NodeClaim", "metadata": self.0.metadata, "spec": self.0.spec})
    }
}

impl KubeCall {
    pub fn is_read(&self) -> bool {
        matches!(self, Self::Get { .. } | Self::List { .. } | Self::Read(_) | Self::ReadTemplate { .. })
    }
}

#[derive(Debug)]
pub enum KubeReply {
    /// The call succeeded, and the server returned these objects.
    Done(Vec<(Key, Object)>),
    Document(Value),
    /// The server refused the call, so nothing happened.
    Rejected {
        code: u16,
        message: String,
    },
    /// The call may or may not have taken effect.
    Unknown(String),
}

impl KubeReply {
    pub(crate) fn is_forbidden(&self) -> bool {
        matches!(self, Self::Rejected { code: 403, .. })
    }
}

/// A call of the solver, which takes too long for the engine's own thread.
#[derive(Debug)]
pub struct SolverJob(pub(crate) Question);

#[derive(Debug)]
pub(crate) enum Question {
    Schedule(Arc<Snapshot>, Options),
    /// The pods are of no use unless all get a place.
    ScheduleWhole(Arc<Snapshot>, Options),
    Consolidate(Arc<ConsolidationInput>, Options),
}

#[derive(Debug)]
pub struct SolverResult(pub(crate) Answer);

/// An answer comes with its input, since it refers to that by index.
#[derive(Debug)]
pub(crate) enum Answer {
    Plan(Arc<Snapshot>, Plan),
    Proposal(Arc<ConsolidationInput>, Proposal),
    Lost,
}

impl SolverJob {
    pub fn run(self) -> SolverResult {
        SolverResult(match self.0 {
            Question::Consolidate(input, options) => {
                let proposal = joiner_solver::consolidate(&input, options);
                Answer::Proposal(input, proposal)
            }
            Question::ScheduleWhole(snapshot, options) => {
                let plan = joiner_solver::solve_whole(&snapshot, options);
                Answer::Plan(snapshot, plan)
            }
            Question::Schedule(snapshot, options) => {
                let plan = joiner_solver::solve(&snapshot, options);
                Answer::Plan(snapshot, plan)
            }
        })
    }
}

impl SolverResult {
    /// The result of a job that did not finish.
    pub fn lost() -> Self {
        Self(Answer::Lost)
    }
}
