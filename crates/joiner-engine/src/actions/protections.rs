//! Makes the Events about a pod's `karpenter.sh/do-not-disrupt`, which disruption and termination both report.

use joiner_api::Time;
use joiner_model::Pod;

use crate::outbox::Outbox;
use crate::report::Report;

pub fn report_timed_protection(pod: &Pod, now: Time, out: &mut Outbox) {
    let Some(until) = pod.protected_until().ok().flatten().filter(|until| *until != Time::NEVER) else { return };
    let report = Report::debug("pod has a timed protection").about_pod(pod);
    out.report_throttled(if now < until {
        report.event("DoNotDisruptUntil").detail(format!("it is protected until {until}"))
    } else {
        report.event("DoNotDisruptGracePeriodElapsed").detail(format!("its protection ended at {until}"))
    });
}

pub fn report_invalid_protection(pod: &Pod, value: &str, out: &mut Outbox) {
    let report =
        Report::error("invalid do-not-disrupt annotation").about_pod(pod).event("InvalidDoNotDisruptAnnotation");
    let detail =
        format!("karpenter.sh/do-not-disrupt is {value:?}; write \"true\" or a duration such as \"30m\", or remove it");
    out.report_throttled(report.detail(detail));
}
