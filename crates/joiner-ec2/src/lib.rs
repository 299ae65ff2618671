//! Everything that Joiner knows about AWS, short of the wire: [`Provider`] answers the engine's cloud calls through
//! the narrow [`api::Aws`] trait, which the real SDK and the simulator both implement.

pub mod api;
mod branches;
mod capacity;
mod cluster;
mod errors;
mod family;
mod fleet;
mod images;
mod instances;
mod labels;
mod notices;
mod permissions;
mod placement;
mod prices;
mod profiles;
mod provider;
mod region;
mod resolve;
mod sweep;
mod templates;
mod user_data;
mod validate;

pub use capacity::{Findings, Overheads, catalog, predict};
pub use provider::{Provider, ProviderSettings};
pub use region::{Accelerator, Region, TypeFacts};
pub use sweep::Leftovers;
pub use validate::idle_settings;
