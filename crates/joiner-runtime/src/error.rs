//! Why a request to the API server failed. `client` makes these errors, and its callers decide whether to try again.

use std::time::Duration;

use http::header::RETRY_AFTER;
use http::response::Parts;
use serde_json::Value;

/// One reply must not be able to stop a kind of request for longer than this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct ApiError {
    /// The HTTP status is `None` if no answer came, or none that could be read.
    pub code: Option<u16>,
    pub message: String,
    /// How long the API server asked its client to wait; zero if it did not ask.
    pub retry_after: Duration,
}

impl ApiError {
    pub(crate) fn new(code: Option<u16>, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), retry_after: Duration::ZERO }
    }

    /// Keeps only the root cause, since the layers above it say nothing that a user can act on.
    pub fn unanswered(error: &dyn std::error::Error) -> Self {
        let mut cause = error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        Self::new(None, cause.to_string())
    }

    /// The body is usually a Status, but a proxy or the API server's flow control answers in plain text.
    pub(crate) fn from_response(head: &Parts, body: &[u8]) -> Self {
        let status: Value = serde_json::from_slice(body).unwrap_or_default();
        let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Self {
            code: Some(head.status.as_u16()),
            message: status["message"].as_str().map_or(head.status.to_string(), Into::into),
            retry_after: bounded_pause(seconds),
        }
    }

    /// From the Status in a watch's `ERROR` event.
    pub(crate) fn from_status(status: &Value) -> Self {
        Self {
            code: status["code"].as_u64().and_then(|code| code.try_into().ok()),
            message: status["message"].as_str().unwrap_or("the API server ended the watch with an error").into(),
            retry_after: bounded_pause(status["details"]["retryAfterSeconds"].as_u64()),
        }
    }
}

fn bounded_pause(seconds: Option<u64>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(0)).min(MAX_RETRY_AFTER)
}

impl std::fmt::Display for ApiError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}
