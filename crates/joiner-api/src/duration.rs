//! Reads and writes durations in Go's notation, which Karpenter's resources, annotations and flags use.

use std::time::Duration;

/// Reads a non-negative duration in Go's notation, such as `90s`, `1h30m` or `1.5ms`.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanos: u64 = 0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let scale: u64 = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        let part = match number.parse::<u64>() {
            Ok(whole) => whole.checked_mul(scale)?,
            Err(_) => (number.parse::<f64>().ok()? * scale as f64).round() as u64,
        };
        nanos = nanos.checked_add(part).filter(|total| i64::try_from(*total).is_ok())?;
        if tail.is_empty() {
            return Some(Duration::from_nanos(nanos));
        }
        rest = tail;
    }
}

/// Writes a duration for people, in a form that [`parse_duration`] reads: `250ms`, `45s`, `1h30m`.
pub fn format_duration(span: Duration) -> String {
    let seconds = span.as_secs();
    if seconds == 0 {
        return if span.is_zero() { "0s".into() } else { format!("{}ms", span.as_millis()) };
    }
    let parts = [(seconds / 3600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    parts.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_compounds_and_fractions() {
        for (text, millis) in [("90s", 90_000), ("1h30m", 5_400_000), ("720h0m0s", 2_592_000_000), ("1.5s", 1500)] {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn refuses_what_go_refuses() {
        for text in ["", "5", "s", "-1s", "1d", "1h 5m", "1..2s", "9999999999h", "Never", "1s5"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }

    #[test]
    fn leaves_out_zero_parts() {
        assert_eq!(format_duration(Duration::from_secs(3605)), "1h5s");
    }
}
