//! A map whose entries expire, and the digest that names cached and created things after their inputs. Each module
//! that caches AWS's answers wraps these maps in a struct of its own.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::lock::Mutex;
use joiner_api::Time;

struct Entry<T> {
    value: T,
    expires: Time,
}

pub struct Cache<T>(Mutex<BTreeMap<String, Entry<T>>>);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }
}

impl<T: Clone> Cache<T> {
    pub async fn get(&self, key: &str, now: Time) -> Option<T> {
        self.0.lock().await.get(key).filter(|entry| now < entry.expires).map(|entry| entry.value.clone())
    }

    /// Stores the value and returns it. Expired entries are dropped here, so that the map stays small.
    pub async fn put(&self, key: &str, value: T, now: Time, lifetime: Duration) -> T {
        let mut entries = self.0.lock().await;
        entries.retain(|_, entry| now < entry.expires);
        entries.insert(key.into(), Entry { value: value.clone(), expires: now + lifetime });
        value
    }

    /// Makes an entry expire no later than `latest`.
    pub async fn shorten(&self, key: &str, latest: Time) {
        if let Some(entry) = self.0.lock().await.get_mut(key) {
            entry.expires = latest.min(entry.expires);
        }
    }

    pub async fn take_keys(&self) -> Vec<String> {
        std::mem::take(&mut *self.0.lock().await).into_keys().collect()
    }

    pub async fn clear(&self) {
        self.0.lock().await.clear();
    }
}

/// Hashes the inputs. Every process and release must get the same value, since AWS resources are named after it.
pub fn digest(inputs: &impl serde::Serialize) -> u64 {
    use sha2::Digest;
    sha2::Sha256::digest(serde_json::to_vec(inputs).unwrap_or_default())
        .iter()
        .take(8)
        .fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}
