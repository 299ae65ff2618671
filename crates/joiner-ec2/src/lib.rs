//! Everything that Joiner knows about AWS, short of the wire: [`Provider`] answers the engine's cloud calls through
//! the narrow [`api::Aws`] trait, which the real SDK and the simulator both implement.
//!
//! `provider` dispatches each call to one module, and each module keeps its own caches private:
//!
//! | Call | Modules |
//! |---|---|
//! | Resolve a class | `resolve`, which asks `cluster`, `prices`, `images`, `profiles`, `placement` and `validate`, and makes the rules of `drift` |
//! | Launch | `fleet`, which gets its launch templates from `templates` and `user_data` |
//! | List, tag, reboot, terminate | `instances` |
//! | Interruptions, health, zonal shifts | `notices` |
//!
//! `permissions` and `sweep` serve the `doctor` and `sweep` commands. `region`, `capacity`, `expressions`, `devices`,
//! `labels`, `family`, `branches` and `spot_advisor` describe instance types and images, and `errors` classifies AWS's
//! errors.

pub mod api;
mod branches;
mod cache;
mod capacity;
mod cluster;
mod devices;
mod drift;
mod errors;
mod expressions;
mod family;
mod fleet;
mod gates;
mod images;
mod instances;
mod labels;
mod launch_spec;
mod notices;
mod permissions;
mod placement;
mod prices;
mod profiles;
mod provider;
mod region;
mod resolve;
mod spot_advisor;
mod sweep;
mod templates;
mod user_data;
mod validate;

pub use capacity::{Findings, Overheads, catalog, predict};
pub use devices::{add_devices, slice_specs};
pub use gates::AwsGates;
pub use provider::{Provider, ProviderSettings};
pub use region::{Accelerator, Region, TypeFacts};
pub use spot_advisor::{RegionAdvice, SpotAdvice, parse_spot_advisor};
pub use sweep::Leftovers;
pub use validate::{NotReady, check_settings, idle_settings};
