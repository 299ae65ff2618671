//! How long the runtime waits for the API server. Tests shorten these limits, and users cannot change them.

use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Limits {
    /// How long the answer to a request may take. The API server itself gives up on a write after 34 seconds.
    pub request: Duration,
    /// How long one page of a list may take. The API server itself gives up after 60 seconds.
    pub page: Duration,
    /// How long a list that the engine asked for may take, with all its pages.
    pub list: Duration,
    /// How long a request may wait behind others of its kind, before the engine decides afresh whether it is wanted.
    pub queue: Duration,
    /// How long the API server may take to accept a watch.
    pub watch_start: Duration,
    /// How long the API server is asked to keep a watch open.
    pub watch: Duration,
    /// How long the watch after a broken one is. The end of this short watch shows that the cache has caught up.
    pub catch_up: Duration,
    /// A watch that ends sooner than this has failed.
    pub shortest_watch: Duration,
    /// A watch that should have ended, and has sent nothing for this long, is silent.
    pub watch_grace: Duration,
    /// The first pause after a watch failed. It doubles with each failure in a row.
    pub watch_pause: Duration,
    /// A kind whose watch stays broken is listed this often, so that launches go on.
    pub relist: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request: Duration::from_secs(35),
            page: Duration::from_secs(60),
            list: Duration::from_secs(120),
            queue: Duration::from_secs(60),
            watch_start: Duration::from_secs(15),
            watch: Duration::from_secs(30),
            catch_up: Duration::from_secs(5),
            shortest_watch: Duration::from_secs(4),
            watch_grace: Duration::from_secs(5),
            watch_pause: Duration::from_millis(250),
            relist: Duration::from_secs(60),
        }
    }
}
