//! The metrics of this process itself, which every [`Page`] has.
//!
//! The library's own process collector is not used, because it cuts CPU time to whole seconds.

use prometheus::proto::MetricType;

use super::{Page, counter};

/// Linux reports CPU time in this unit, whatever its own clock rate is.
const TICKS_PER_SECOND: f64 = 100.0;

pub fn add_to(page: &mut Page) {
    let version = concat!("joiner-", env!("CARGO_PKG_VERSION"));
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    page.gauge(
        "karpenter_build_info",
        &[("version", version), ("goarch", architecture), ("commit", crate::COMMIT)],
        1.0,
    );
    if let Some(seconds) = cpu_seconds() {
        page.add("process_cpu_seconds_total", MetricType::COUNTER, counter(seconds));
    }
    if let Some(bytes) = resident_bytes() {
        page.gauge("process_resident_memory_bytes", &[], bytes);
    }
}

fn cpu_seconds() -> Option<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    // The program's name may hold spaces, so fields are counted from the bracket that ends it.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
    let user_ticks: f64 = fields.next()?.parse().ok()?;
    let system_ticks: f64 = fields.next()?.parse().ok()?;
    Some((user_ticks + system_ticks) / TICKS_PER_SECOND)
}

fn resident_bytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: f64 = status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024.0)
}
