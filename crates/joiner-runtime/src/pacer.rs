//! Limits the rate of requests. `client` and `events` use it for the API server, and a provider may for its cloud.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

/// A token bucket that serves callers in the order in which they ask.
pub struct Pacer {
    interval: Duration,
    burst: u32,
    /// When the bucket will be full again.
    full_at: Mutex<Instant>,
}

impl Pacer {
    pub fn new(burst: u32, per_second: u32) -> Self {
        Self {
            interval: Duration::from_secs(1) / per_second.max(1),
            burst: burst.max(1),
            full_at: Mutex::new(Instant::now()),
        }
    }

    fn reserve(&self) -> Duration {
        let mut full_at = self.full_at.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let now = Instant::now();
        *full_at = (*full_at).max(now) + self.interval;
        (*full_at - now).saturating_sub(self.interval * self.burst)
    }

    pub async fn wait(&self) {
        let delay = self.reserve();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
    }
}
