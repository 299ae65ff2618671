//! Makes the durations and back-offs that all layers use.

use std::time::Duration;

use joiner_api::Time;

/// Returns `first` after one failure, and twice as long with each further one, up to `max`.
pub fn backoff(failures: u32, first: Duration, max: Duration) -> Duration {
    first.saturating_mul(1 << failures.saturating_sub(1).min(20)).min(max)
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

/// The API server stores times without their milliseconds.
pub fn whole_seconds(time: Time) -> Time {
    Time(time.0 - time.0 % 1000)
}
