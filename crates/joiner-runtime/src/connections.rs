//! The pool of connections to the API server.
//!
//! Each request and each watch has an HTTP/1.1 connection to itself, so a slow one holds up no other. A load balancer
//! or a NAT gateway can drop connections without a word, and then usually drops many. So one time-out discards the
//! whole pool. Requests that are under way keep their connections.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use http::HeaderValue;
use http::header::USER_AGENT;
use hyper_util::client::proxy::matcher::Matcher;
use kube::{Client, Config};
use tokio::time::Instant;

pub struct Connections {
    pub config: Config,
    pool: Mutex<Pool>,
}

struct Pool {
    client: Client,
    created: Instant,
}

impl Connections {
    pub fn new(mut config: Config) -> anyhow::Result<Self> {
        // kube would repeat a 429, which is also how a PodDisruptionBudget refuses an eviction.
        config.default_retry = false;
        config.headers.push((USER_AGENT, HeaderValue::from_static(concat!("joiner/", env!("CARGO_PKG_VERSION")))));
        let exemptions = std::env::var("NO_PROXY").or_else(|_| std::env::var("no_proxy")).unwrap_or_default();
        if is_exempt_from_proxy(&config, &exemptions) {
            config.proxy_url = None;
        }
        let client = Client::try_from(config.clone()).context("cannot use the cluster's credentials")?;
        Ok(Self { config, pool: Mutex::new(Pool { client, created: Instant::now() }) })
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn client(&self) -> Client {
        self.pool().client.clone()
    }

    /// Starts a new pool, with credentials that are read afresh, after a request that began at `began` has failed.
    /// A failure says nothing about a pool that is younger than the request.
    pub fn replace_if_older_than(&self, began: Instant) {
        {
            let mut pool = self.pool();
            if pool.created > began {
                return;
            }
            pool.created = Instant::now();
        }
        // This may run a credential plugin, so the lock is not held.
        match Client::try_from(self.config.clone()) {
            Ok(client) => self.pool().client = client,
            Err(error) => tracing::error!(%error, "could not renew the connections to the API server"),
        }
    }
}

/// kube has applied `NO_PROXY` already, but takes `example.com` for that one host. In Go it covers subdomains too.
fn is_exempt_from_proxy(config: &Config, exemptions: &str) -> bool {
    let Some(proxy) = &config.proxy_url else { return false };
    Matcher::builder().all(proxy.to_string()).no(exemptions).build().intercept(&config.cluster_url).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_domain_exempts_its_subdomains() {
        let mut config = Config::new("https://api.example.com".parse().unwrap());
        config.proxy_url = Some("http://127.0.0.1:9".parse().unwrap());
        assert!(is_exempt_from_proxy(&config, "other.org, example.com"));
        assert!(!is_exempt_from_proxy(&config, "ample.com"));
        assert!(!is_exempt_from_proxy(&config, ""));
    }
}
