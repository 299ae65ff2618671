//! Holds all that the engine knows, as plain data. Nothing here sends a request, sets a timer or makes a report.
//!
//! - `cluster` holds the objects, and `watches` says how far they can be trusted.
//! - `supply` holds what can be launched, and what is running in the cloud.
//! - `in_flight` holds what Joiner has decided and the cluster does not show yet.
//!
//! The parts are public, but the data within each changes only through its own methods. A question that spans several
//! parts belongs in `view`. What only one controller needs stays in that controller.

pub mod cluster;
pub mod in_flight;
pub mod supply;
pub mod watches;

use joiner_api::{ProviderInfo, Time};
use joiner_model::DefaultSpreads;

use self::cluster::Cluster;
use self::in_flight::InFlight;
use self::supply::Supply;
use self::watches::Watches;
use crate::settings::Settings;

pub struct State {
    pub now: Time,
    /// When this process began to lead.
    pub started: Time,
    pub settings: Settings,
    /// Whether the process is about to exit.
    pub is_stopping: bool,
    pub cluster: Cluster,
    /// It gives pods the scheduler's default constraints before they are stored.
    pub default_spreads: DefaultSpreads,
    pub watches: Watches,
    pub supply: Supply,
    pub in_flight: InFlight,
}

impl State {
    pub fn new(settings: Settings, now: Time) -> Self {
        Self {
            now,
            started: now,
            is_stopping: false,
            cluster: Cluster::default(),
            default_spreads: settings.default_spreads.clone(),
            watches: Watches::new(settings.features.kinds(settings.provider)),
            supply: Supply::default(),
            in_flight: InFlight::default(),
            settings,
        }
    }

    pub fn provider(&self) -> &'static ProviderInfo {
        self.settings.provider
    }
}
