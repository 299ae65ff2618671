//! Saves the trace of each run in the folder that `JOINER_TRACES` names. `scripts/traces` says how to use them.

use std::cell::Cell;
use std::path::PathBuf;

use joiner_sim::Trace;

/// A new trace, if traces are asked for.
pub fn begin() -> Option<Trace> {
    std::env::var_os("JOINER_TRACES")?;
    Some(if std::env::var_os("JOINER_TRACE_LINES").is_some() { Trace::with_lines() } else { Trace::default() })
}

pub fn save(name: &str, trace: Option<&Trace>) {
    if let (Some(folder), Some(trace)) = (std::env::var_os("JOINER_TRACES"), trace) {
        let text = format!("{}{:016x}\n", trace.lines(), trace.digest());
        std::fs::write(PathBuf::from(folder).join(name), text).unwrap();
    }
}

/// Names a run after its test, which may have several.
pub fn next_name() -> String {
    thread_local!(static RUNS: Cell<usize> = const { Cell::new(0) });
    RUNS.set(RUNS.get() + 1);
    format!("{}-{}", std::thread::current().name().unwrap().replace("::", "."), RUNS.get())
}
