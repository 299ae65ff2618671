//! One watch request, read event by event.
//!
//! A quiet watch looks just like a dead one, and the API server sends no heartbeat that can be relied on. But it does
//! end a watch when it was asked to. So watches are short, and one that fails to end has gone silent.

use std::time::Duration;

use http::Method;
use http_body_util::BodyExt;
use joiner_model::Kind;
use kube::client::Body;
use tokio::time::{Instant, timeout_at};

use crate::{Api, ApiError};

pub struct Stream {
    api: Api,
    body: Body,
    opened: Instant,
    length: Duration,
    buffer: Vec<u8>,
    /// How much of the buffer has been handed out.
    consumed: usize,
}

impl Stream {
    /// Asks for the changes after `version`, for `length`.
    pub async fn open(api: &Api, kind: Kind, version: &str, length: Duration) -> Result<Self, ApiError> {
        let path = format!(
            "{}?watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={version}",
            Api::path(kind, None),
            length.as_secs()
        );
        let body = api.open(api.limits.watch_start, Method::GET, &path, None).await?;
        Ok(Self { api: api.clone(), body, opened: Instant::now(), length, buffer: Vec::new(), consumed: 0 })
    }

    pub fn age(&self) -> Duration {
        self.opened.elapsed()
    }

    /// The JSON of the next event; `None` once the API server has ended the watch.
    pub async fn next_event(&mut self) -> Result<Option<&[u8]>, ApiError> {
        let mut searched = self.consumed;
        loop {
            if let Some(offset) = self.buffer[searched..].iter().position(|byte| *byte == b'\n') {
                let start = self.consumed;
                self.consumed = searched + offset + 1;
                return Ok(Some(&self.buffer[start..self.consumed]));
            }
            self.buffer.drain(..self.consumed);
            self.consumed = 0;
            searched = self.buffer.len();
            if !self.receive().await? {
                // An event that was cut short comes again in the next watch.
                return Ok(None);
            }
        }
    }

    /// Adds to the buffer. Returns false at the end of the body.
    async fn receive(&mut self) -> Result<bool, ApiError> {
        // A backlog may still be arriving after the watch should have ended.
        let deadline = (self.opened + self.length).max(Instant::now()) + self.api.limits.watch_grace;
        let Ok(frame) = timeout_at(deadline, self.body.frame()).await else {
            self.api.connections.replace_if_older_than(self.opened);
            return Err(ApiError::new(None, "the watch went silent"));
        };
        let Some(frame) = frame else { return Ok(false) };
        if let Ok(data) = frame.map_err(|error| ApiError::unanswered(&error))?.into_data() {
            self.buffer.extend_from_slice(&data);
        }
        Ok(true)
    }
}
