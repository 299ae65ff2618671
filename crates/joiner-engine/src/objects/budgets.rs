//! Reads a NodePool's disruption budgets and their schedules. `view::budgets` counts the pool's nodes against them.

use jiff::tz::TimeZone;
use joiner_api::{Budget, DisruptionReason, NodePool, Time, parse_duration};

use crate::blocker::Blocker;
use crate::options::pool::PoolOptions;

/// Karpenter's metrics show this number for no limit.
const UNLIMITED: usize = i32::MAX as usize;

/// The end of the budget's latest window, which may have passed.
fn window_end(budget: &Budget, zone: &TimeZone, now: Time) -> Result<Time, String> {
    let Some(schedule) = &budget.schedule else { return Ok(Time::NEVER) };
    let duration = budget.duration.as_deref().and_then(parse_duration).ok_or("has a schedule but no duration")?;
    let cron = super::schedule::parse_schedule(schedule)
        .map_err(|error| format!("has the schedule {schedule:?}, which is no cron expression ({error})"))?;
    let moment = jiff::ZonedDateTime::new(Time(now.0 - now.0 % 1000).timestamp(), zone.clone());
    let fired = cron
        .find_previous_occurrence(&moment, true)
        .map_err(|_| format!("has the schedule {schedule:?}, which never fires"))?;
    Ok(Time(fired.timestamp().as_millisecond()) + duration)
}

fn covers(budget: &Budget, reason: DisruptionReason) -> bool {
    budget.reasons.as_ref().is_none_or(|reasons| reasons.contains(&reason))
}

/// Finds a budget in force that allows no nodes. The block lasts through all such windows that follow without a gap.
pub fn blocking_budget(pool: &NodePool, reason: DisruptionReason, now: Time) -> Option<Blocker> {
    /// So many windows in a row are taken to go on for ever.
    const MAX_WINDOWS: usize = 50;
    let zone = PoolOptions::for_disruption(pool).ok()?.time_zone;
    let longest_window_at = |at: Time| {
        let budgets = pool.spec.disruption.budgets.iter().enumerate();
        budgets
            .filter(|(_, budget)| budget.nodes.trim_end_matches('%').parse() == Ok(0) && covers(budget, reason))
            .filter_map(|(index, budget)| Some((window_end(budget, &zone, at).ok().filter(|end| at < *end)?, index)))
            .max()
    };
    let (mut until, index) = longest_window_at(now)?;
    for _ in 1..MAX_WINDOWS {
        if until == Time::NEVER {
            break;
        }
        match longest_window_at(until) {
            Some((end, _)) => until = end,
            None => return Some(Blocker::PoolBudget { index, reason, until }),
        }
    }
    Some(Blocker::PoolBudget { index, reason, until: Time::NEVER })
}

/// Returns how many of a pool's `size` nodes its budgets let go at once for this reason.
pub fn allowance(pool: &NodePool, reason: DisruptionReason, size: usize, now: Time) -> Result<usize, String> {
    let options = PoolOptions::for_disruption(pool)?;
    let mut allowed = UNLIMITED;
    for (index, budget) in pool.spec.disruption.budgets.iter().enumerate() {
        let complaint = |problem: String| format!("spec.disruption.budgets[{index}] {problem}");
        let nodes = match budget.nodes.strip_suffix('%') {
            Some(percent) => percent.parse::<usize>().map(|percent| size.saturating_mul(percent).div_ceil(100)),
            None => budget.nodes.parse(),
        };
        let nodes =
            nodes.map_err(|_| complaint(format!("has nodes {:?}; write a number or a percentage", budget.nodes)))?;
        if now < window_end(budget, &options.time_zone, now).map_err(complaint)? && covers(budget, reason) {
            allowed = allowed.min(nodes);
        }
    }
    Ok(allowed)
}

/// What is wrong with the pool's disruption settings. While anything is, none of its nodes is disrupted by choice.
pub fn pool_problem(pool: &NodePool, now: Time) -> Option<String> {
    allowance(pool, DisruptionReason::Empty, 0, now).err()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::names;

    fn allowed(budgets: Value, zone: &str, size: usize, at: &str) -> Result<usize, String> {
        let mut pool = NodePool::default();
        pool.spec.disruption.budgets = serde_json::from_value(budgets).unwrap();
        pool.metadata.annotations.insert(names::TIME_ZONE.into(), zone.into());
        allowance(&pool, DisruptionReason::Drifted, size, Time::parse(at).unwrap())
    }

    #[test]
    fn the_tightest_budget_that_names_the_reason_applies() {
        let at = "2026-01-05T00:00:00Z";
        assert_eq!(allowed(json!([{"nodes": "10%"}]), "UTC", 11, at), Ok(2));
        assert_eq!(
            allowed(
                json!([{"nodes": "5"}, {"nodes": "0", "reasons": ["Empty"]}, {"nodes": "0", "reasons": []}]),
                "UTC",
                11,
                at
            ),
            Ok(5)
        );
        assert_eq!(allowed(json!([]), "UTC", 11, at), Ok(UNLIMITED));
    }

    #[test]
    fn a_window_includes_its_start_but_not_its_end_in_its_own_zone() {
        let office = json!([{"nodes": "0", "schedule": "0 9 * * mon-fri", "duration": "8h"}]);
        let is_shut = |zone, at| allowed(office.clone(), zone, 10, at) == Ok(0);
        assert!(is_shut("UTC", "2026-01-05T09:00:00Z") && is_shut("UTC", "2026-01-05T16:59:59Z"));
        assert!(!is_shut("UTC", "2026-01-05T17:00:00Z") && !is_shut("UTC", "2026-01-04T10:00:00Z"));
        assert!(is_shut("Asia/Tokyo", "2026-01-05T00:30:00Z") && !is_shut("Asia/Tokyo", "2026-01-05T09:00:00Z"));
    }

    #[test]
    fn schedules_mean_what_they_do_to_karpenter() {
        // 5 January 2026 is a Monday.
        let cases = [
            ("0 0/6 * * *", "01-05T18:00", "01-05T19:00"),
            ("5/20 * * * *", "01-05T03:45", "01-05T03:40"),
            ("0 9 ? * MON/2", "01-07T09:00", "01-11T09:00"),
            ("0 9 1/10 Jan/6 ?", "07-21T09:00", "02-21T09:00"),
            ("00 09,,12 * * *", "01-05T12:00", "01-05T10:00"),
            ("0 */30 * * *", "01-05T00:00", "01-05T06:00"),
            ("0 9 */2 * mon", "01-12T09:00", "01-06T09:00"),
            ("0 9 */1 * mon", "01-12T09:00", "01-07T09:00"),
            ("0 9 1-31 * mon", "01-07T09:00", "01-07T10:00"),
            ("0  9\t* * 7", "01-11T09:00", "01-12T09:00"),
            ("@midnight", "01-05T00:00", "01-05T12:00"),
        ];
        for (schedule, inside, outside) in cases {
            let budgets = json!([{"nodes": "0", "schedule": schedule, "duration": "1m"}]);
            let at = |time| allowed(budgets.clone(), "UTC", 10, &format!("2026-{time}:30Z"));
            assert_eq!((at(inside), at(outside)), (Ok(0), Ok(UNLIMITED)), "{schedule}");
        }
    }

    #[test]
    fn what_cannot_be_understood_is_an_error_and_never_unlimited() {
        let at = "2026-01-05T00:00:00Z";
        let with = |schedule: &str| {
            allowed(json!([{"nodes": "1", "schedule": schedule, "duration": "1h"}]), "UTC", 1, at).unwrap_err()
        };
        assert!(with("61 * * * *").contains("budgets[0] has the schedule"));
        assert!(with("0 0 30 2 *").contains("never fires"));
        assert!(allowed(json!([]), "Mars/Olympus", 1, at).unwrap_err().contains(names::TIME_ZONE));
    }
}
