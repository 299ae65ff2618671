//! Works out what a month costs where demand is not the same all month: CronJobs run for a part of it, and autoscalers have
//! a range.

use std::time::Duration;

use jiff::tz::TimeZone;
use joiner_api::Time;
use joiner_manifests::{Schedule, Workload, identity_of};
use joiner_model::{Pod, Snapshot};
use joiner_solver::Options;
use serde::Serialize;

use crate::input::Inputs;
use crate::output::{HOURS_PER_MONTH, rounded};

/// A run is taken to last this long if its CronJob does not say.
const ASSUMED_RUN: Duration = Duration::from_mins(10);
/// A node is also paid for while it boots, and until it is found empty.
const AROUND_A_RUN: Duration = Duration::from_mins(2);
const YEAR: Duration = Duration::from_hours(365 * 24);
/// The rate of a frequent schedule is judged by this many of its runs.
const MAX_RUNS: usize = 5000;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CronJobCost {
    pub name: String,
    pub runs_per_month: f64,
    pub seconds_per_run: u64,
    pub is_run_time_assumed: bool,
    pub usd_per_month: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Month {
    /// The new nodes' bill, with those of CronJobs counted only while they run.
    pub usd: f64,
    pub cron_jobs: Vec<CronJobCost>,
}

/// The new nodes with every autoscaler at its most replicas.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AtMost {
    pub pods: usize,
    pub unplaced_pods: usize,
    pub nodes: usize,
    pub usd_per_hour: f64,
    pub usd_per_month: f64,
}

fn runs_per_month(schedule: &str, from: Time) -> Option<f64> {
    let cron = joiner_engine::parse_schedule(schedule).ok()?;
    let mut last = jiff::ZonedDateTime::new(from.timestamp(), TimeZone::UTC);
    let (mut runs, mut span) = (0, Duration::ZERO);
    while runs < MAX_RUNS {
        last = cron.find_next_occurrence(&last, false).ok()?;
        span = Time(last.timestamp().as_millisecond()).since(from).min(YEAR);
        if span == YEAR {
            break;
        }
        runs += 1;
    }
    Some(runs as f64 * HOURS_PER_MONTH * 3600.0 / span.as_secs_f64().max(1.0))
}

/// Returns `None` if no CronJob has pods to place. One whose schedule cannot be read counts as running all month.
pub fn of(
    inputs: &Inputs,
    snapshot: &Snapshot,
    options: Options,
    usd_per_hour: f64,
    fixed_usd_per_hour: f64,
) -> Option<Month> {
    let scheduled = inputs.manifests.workloads.iter().filter(|workload| workload.replicas > 0);
    let jobs: Vec<(&Workload, &Schedule, f64)> = scheduled
        .filter_map(|workload| {
            let schedule = workload.schedule.as_ref()?;
            Some((workload, schedule, runs_per_month(&schedule.cron, inputs.now)?))
        })
        .collect();
    if jobs.is_empty() {
        return None;
    }
    let is_of = |pod: &Pod, job: &Workload| identity_of(pod) == identity_of(&job.template);
    let price_of = |is_kept: &dyn Fn(&Pod) -> bool| {
        let pods = snapshot.pods.iter().filter(|pod| is_kept(pod)).cloned().collect();
        joiner_solver::solve(&Snapshot { pods, ..snapshot.clone() }, options).price()
    };
    let steady = price_of(&|pod| jobs.iter().all(|(job, ..)| !is_of(pod, job))).min(usd_per_hour);
    let cost = |(job, schedule, runs): &(&Workload, &Schedule, f64)| {
        // A job costs no more than nodes of its own, nor more than all jobs together add.
        let hourly = price_of(&|pod| is_of(pod, job)).min(usd_per_hour - steady);
        let run = schedule.runs_for.unwrap_or(ASSUMED_RUN);
        let hours = (runs * run.saturating_add(AROUND_A_RUN).as_secs_f64() / 3600.0).min(HOURS_PER_MONTH);
        CronJobCost {
            name: job.template.key.to_string(),
            runs_per_month: if *runs < 10.0 { (runs * 100.0).round() / 100.0 } else { runs.round() },
            seconds_per_run: run.as_secs(),
            is_run_time_assumed: schedule.runs_for.is_none(),
            usd_per_month: rounded(hourly * hours),
        }
    };
    let cron_jobs: Vec<CronJobCost> = jobs.iter().map(cost).collect();
    let of_jobs =
        cron_jobs.iter().map(|each| each.usd_per_month).sum::<f64>().min((usd_per_hour - steady) * HOURS_PER_MONTH);
    Some(Month { usd: rounded((fixed_usd_per_hour + steady) * HOURS_PER_MONTH + of_jobs), cron_jobs })
}
