//! Reads the times of a timeline: spans that may have days, and times of day. A simulation begins at midnight.

use std::time::Duration;

use joiner_api::parse_duration;

const DAY: Duration = Duration::from_hours(24);
pub const MAX_DURATION: Duration = Duration::from_hours(366 * 24);
pub const HINT: &str = "write it like 90s, 1h30m, 2d, 09:30 or 1d 09:30, up to a year";

fn time_of_day(text: &str) -> Option<Duration> {
    let parts: Vec<u64> = text.split(':').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    match parts[..] {
        [hours @ ..=24, minutes @ ..60] => Some(Duration::from_secs(hours * 3600 + minutes * 60)),
        [hours @ ..=24, minutes @ ..60, seconds @ ..60] => {
            Some(Duration::from_secs(hours * 3600 + minutes * 60 + seconds))
        }
        _ => None,
    }
}

pub fn parse(text: &str) -> Option<Duration> {
    let (days, rest) = match text.split_once('d') {
        Some((days, rest)) => {
            (Duration::try_from_secs_f64(days.parse::<f64>().ok()? * DAY.as_secs_f64()).ok()?, rest.trim_start())
        }
        None => (Duration::ZERO, text),
    };
    let rest = if rest.is_empty() && !text.is_empty() {
        Duration::ZERO
    } else {
        parse_duration(rest).or_else(|| time_of_day(rest))?
    };
    days.checked_add(rest).filter(|span| *span <= MAX_DURATION)
}

/// Reads the value of a flag.
pub fn flag(text: &str) -> Result<Duration, &'static str> {
    parse(text).ok_or(HINT)
}
