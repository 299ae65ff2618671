//! Keeps each kind of request from holding up any other.
//!
//! Admission webhooks and the API server's flow control select requests by verb, resource and namespace. So each verb
//! on each resource has a lane, with its own open requests, its own `Retry-After` and its own turn at the shared rate.
//! One namespace can fill only a part of a lane.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};

use crate::Api;

pub const MAX_OPEN_PER_NAMESPACE: usize = 16;
const MAX_OPEN_PER_LANE: usize = 3 * MAX_OPEN_PER_NAMESPACE;

pub struct Lanes {
    api: Api,
    by_name: Mutex<BTreeMap<String, Arc<Lane>>>,
}

impl Lanes {
    pub fn new(api: Api) -> Self {
        Self { api, by_name: Mutex::default() }
    }

    pub fn get(&self, name: &str) -> Arc<Lane> {
        let mut lanes = self.by_name.lock().unwrap_or_else(PoisonError::into_inner);
        lanes.entry(name.into()).or_insert_with(|| Arc::new(Lane::new(self.api.with_own_turn()))).clone()
    }
}

pub struct Lane {
    pub api: Api,
    slots: Arc<Semaphore>,
    /// A namespace's slots exist for as long as one of its requests is open or waits.
    namespaces: Mutex<BTreeMap<String, Weak<Semaphore>>>,
    paused_until: Mutex<Instant>,
}

/// The right to have one request open, until this is dropped.
pub struct Slot {
    _in_namespace: OwnedSemaphorePermit,
    _in_lane: OwnedSemaphorePermit,
}

impl Lane {
    fn new(api: Api) -> Self {
        Self {
            api,
            slots: Arc::new(Semaphore::new(MAX_OPEN_PER_LANE)),
            namespaces: Mutex::default(),
            paused_until: Mutex::new(Instant::now()),
        }
    }

    /// Waits until a request may be sent. Objects of the whole cluster count as one namespace.
    pub async fn enter(&self, namespace: &str) -> Slot {
        let in_namespace = self.open_namespace(namespace).acquire_owned().await.expect("it is never closed");
        let in_lane = self.slots.clone().acquire_owned().await.expect("it is never closed");
        while self.paused_until() > Instant::now() {
            sleep_until(self.paused_until()).await;
        }
        Slot { _in_namespace: in_namespace, _in_lane: in_lane }
    }

    pub fn pause(&self, length: Duration) {
        let mut until = self.paused_until.lock().unwrap_or_else(PoisonError::into_inner);
        *until = (*until).max(Instant::now() + length);
    }

    fn paused_until(&self) -> Instant {
        *self.paused_until.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open_namespace(&self, namespace: &str) -> Arc<Semaphore> {
        let mut namespaces = self.namespaces.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(slots) = namespaces.get(namespace).and_then(Weak::upgrade) {
            return slots;
        }
        namespaces.retain(|_, slots| slots.strong_count() > 0);
        let slots = Arc::new(Semaphore::new(MAX_OPEN_PER_NAMESPACE));
        namespaces.insert(namespace.into(), Arc::downgrade(&slots));
        slots
    }
}
