//! Looks up, for `resolve`, where a class's instances may be put: its capacity reservations and its placement group.
//! Nothing here is cached.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::Time;
use joiner_api::nodeclass::{ClassSpec, ReservationStatus};
use joiner_engine::cloud::Stock;

use crate::Provider;
use crate::api::{AwsResult, PlacementGroup, Reservation, filter};
use crate::resolve::tag_filters;

/// EC2 starts to terminate a capacity block's instances 30 minutes before its end. This leaves 10 for the drain.
const BLOCK_WARNING: Duration = Duration::from_secs(40 * 60);

impl Provider {
    /// Returns the class's usable reservations, in the order of their IDs.
    pub(crate) async fn reservations(&self, spec: &ClassSpec, now: Time) -> AwsResult<Vec<(ReservationStatus, Stock)>> {
        if self.settings.ignores_reservations {
            return Ok(Vec::new());
        }
        let mut found: BTreeMap<String, Reservation> = BTreeMap::new();
        for term in spec.capacity_reservation_selector_terms.iter().flatten() {
            let mut filters = vec![filter("state", "active")];
            if term.id.is_none() {
                filters.extend(term.owner_id.iter().map(|owner| filter("owner-id", owner)));
                filters.extend(term.instance_match_criteria.iter().map(|each| filter("instance-match-criteria", each)));
                filters.extend(tag_filters(term.tags.as_ref()));
            }
            // A term that says nothing must not select all that the account has.
            if term.id.is_none() && filters.len() == 1 {
                continue;
            }
            match self.aws.reservations(term.id.as_deref(), &filters).await {
                Err(error) if error.code == "InvalidCapacityReservationId.NotFound" => {}
                listed => found.extend(listed?.into_iter().map(|each| (each.status.id.clone(), each))),
            }
        }
        let usable = |Reservation { mut status, free, total }: Reservation| {
            let is_block = status.reservation_type.get_or_insert("default".into()) == "capacity-block";
            let is_understood = (is_block || status.reservation_type.as_deref() == Some("default"))
                && ["open", "targeted"].contains(&status.instance_match_criteria.as_str());
            let ends = status.end_time.unwrap_or(Time::NEVER);
            status.end_time = status.end_time.map(|end| Time(end.0 - end.0 % 1000));
            status.state = Some(if is_block && now + BLOCK_WARNING >= ends { "expiring" } else { "active" }.into());
            (is_understood && now < ends).then_some((status, Stock { free, total }))
        };
        Ok(found.into_values().filter_map(usable).collect())
    }

    /// Returns `None` if the class has no selector, or the selector matches nothing.
    pub(crate) async fn placement_group(&self, spec: &ClassSpec) -> AwsResult<Option<PlacementGroup>> {
        let Some(selector) = &spec.placement_group_selector else { return Ok(None) };
        match self.aws.placement_groups(selector, &[filter("state", "available")]).await {
            Err(error) if error.code == "InvalidPlacementGroup.Unknown" => Ok(None),
            listed => Ok(listed?.into_iter().next()),
        }
    }
}
