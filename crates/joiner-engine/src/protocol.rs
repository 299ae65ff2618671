//! What passes between the engine and its driver.

use std::sync::Arc;

use joiner_model::{Key, Kind, Object, Plan, Snapshot};
use joiner_solver::{ConsolidationInput, Options, Proposal};
use serde_json::Value;

use crate::cloud::{CloudCall, CloudResult};
use crate::report::{Report, Sample};

/// Pairs a reply with its request. Every request must get exactly one reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

#[derive(Debug)]
pub enum Input {
    /// A consistent list of this kind is about to be requested.
    Listing(Kind),
    /// Its result, which replaces all that was known.
    Listed(Kind, Vec<(Key, Object)>),
    Changed(Kind, Key, Object),
    /// With the resource version of the removal.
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
    /// Boxed, since a large plan makes effects by the hundred thousand.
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
    /// A consistent read; of pods, only those on `node`.
    List {
        kind: Kind,
        node: Option<Key>,
    },
    Create {
        kind: Kind,
        key: Key,
        body: Value,
    },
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
    },
    /// Any object by its path, answered with [`KubeReply::Document`].
    Read(String),
    /// The pod template and the size of a workload of the group `apps`.
    ReadTemplate {
        plural: String,
        key: Key,
    },
    /// Deletes any object by its path.
    Remove(String),
    /// Done if the role may patch `pods/status`, and rejected with 403 if not.
    MaySteer,
}

impl KubeCall {
    pub fn is_read(&self) -> bool {
        matches!(self, Self::Get { .. } | Self::List { .. } | Self::Read(_) | Self::ReadTemplate { .. })
    }
}

#[derive(Debug)]
pub enum KubeReply {
    /// With the objects that the server returned.
    Done(Vec<(Key, Object)>),
    Document(Value),
    /// Nothing happened.
    Rejected {
        code: u16,
        message: String,
    },
    /// It may or may not have happened.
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
