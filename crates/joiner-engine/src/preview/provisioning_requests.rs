//! Says what would become of each ProvisioningRequest, and books its room in the preview.

use std::sync::Arc;

use joiner_api::{ProvisioningRequest, Time};
use joiner_model::{Key, Plan, Pod, Snapshot};

use super::Preview;
use crate::actions::bookings::{book_plan, review_booking};
use crate::objects::provisioning_requests::{Attempts, BOOKING_TIME, FAILED, Parameters, RequestClass, RequestStage};

pub struct RequestPlan {
    pub request: Arc<ProvisioningRequest>,
    pub outcome: RequestOutcome,
    /// How many nodes have its room, with those that it would launch.
    pub hosts: usize,
    /// The plan for the pods that had no room. It has nodes only if all of them get a place.
    pub plan: Plan,
    pub snapshot: Snapshot,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RequestOutcome {
    /// The text says why the request is for some other controller.
    NotServed(String),
    Failed(String),
    /// Some of its pods would get no node, for this reason.
    NoRoom(String),
    BacksOff {
        until: Time,
    },
    NeedsNodes,
    /// So many of its nodes are not ready yet. They are given back at the deadline.
    AwaitsNodes {
        unready: usize,
        deadline: Option<Time>,
    },
    HasRoom,
    Booked {
        until: Time,
    },
    BookingExpired,
}

impl Preview {
    /// Books room as a controller would: first what has been promised, and then for the oldest request.
    pub fn book_requests(&mut self) -> Vec<RequestPlan> {
        let mut requests: Vec<Arc<ProvisioningRequest>> =
            self.cluster().provisioning_requests().values().cloned().collect();
        requests
            .sort_by_key(|request| (RequestStage::of(request) == RequestStage::Pending, request.metadata.created()));
        requests.into_iter().map(|request| self.book(request)).collect()
    }

    /// Why no node is launched for the pod, if it waits for its request.
    pub fn consumer_wait(&self, pod: &Pod) -> Option<String> {
        self.state.view().consumer_wait(pod).map(|wait| wait.to_string())
    }

    fn book(&mut self, request: Arc<ProvisioningRequest>) -> RequestPlan {
        let key = Key::from(&request.metadata);
        let (mut snapshot, mut plan) = (Snapshot::default(), Plan::default());
        let outcome = self.review(&request).unwrap_or_else(|| {
            if let Some(booking) = self.state.in_flight.bookings.get(&key).filter(|each| !each.unplaced().is_empty()) {
                snapshot = self.state.view().booking_snapshot(&request, booking);
                plan = joiner_solver::solve_whole(&snapshot, self.options());
                book_plan(&request, &snapshot, &plan, &mut self.state, &mut self.out);
            }
            self.outcome_of_plan(&request, &plan)
        });
        if !plan.refusals.is_empty() {
            plan.nodes.clear();
        }
        let hosts = self.state.in_flight.bookings.get(&key).map_or(0, |booking| booking.places().len());
        RequestPlan { request, outcome, hosts, plan, snapshot }
    }

    /// Finds the room that the request has already. Returns its outcome if that needs no plan.
    fn review(&mut self, request: &ProvisioningRequest) -> Option<RequestOutcome> {
        if let Err(why) = RequestClass::of(request) {
            return Some(RequestOutcome::NotServed(why));
        }
        let missing_template = review_booking(request, &mut self.state, &mut self.out).err();
        match RequestStage::of(request) {
            RequestStage::Failed => {
                Some(RequestOutcome::Failed(request.status.conditions.get(FAILED)?.message.clone()))
            }
            RequestStage::BookingExpired => Some(RequestOutcome::BookingExpired),
            RequestStage::Booked { .. } => None,
            RequestStage::Pending => {
                let mistake = Parameters::of(request).err().map(|problem| problem.message).or(missing_template);
                let retry_at = Attempts::of(request).retry_at.filter(|retry_at| self.now() < *retry_at);
                mistake.map(RequestOutcome::Failed).or(retry_at.map(|until| RequestOutcome::BacksOff { until }))
            }
        }
    }

    fn outcome_of_plan(&self, request: &ProvisioningRequest, plan: &Plan) -> RequestOutcome {
        let view = self.state.view();
        let booking = view.in_flight.bookings.get(&Key::from(&request.metadata));
        let unready = booking.map_or(0, |booking| view.unready_hosts(booking));
        if let RequestStage::Booked { since } = RequestStage::of(request) {
            RequestOutcome::Booked { until: since + BOOKING_TIME }
        } else if let Some(why) = booking.and_then(|booking| booking.shortfall()) {
            RequestOutcome::NoRoom(why.into())
        } else if !plan.nodes.is_empty() {
            RequestOutcome::NeedsNodes
        } else if unready > 0 {
            RequestOutcome::AwaitsNodes { unready, deadline: view.attempt_deadline(request) }
        } else {
            RequestOutcome::HasRoom
        }
    }
}
