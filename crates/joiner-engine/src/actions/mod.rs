//! Steps that more than one controller takes. Each is a plain function, and its signature says what it may do: with a
//! `View` it only reads the state, with `&mut State` it changes it, and with an `Outbox` it sends and wakes.
//!
//! | Module | Does |
//! |---|---|
//! | `observe`, `writes` | Stores what a watch or a write has shown, and wakes the tasks that it concerns |
//! | `catalogs` | Keeps the supply in step with classes, pools, overlays and settings |
//! | `drafts` | Turns a planned node into a claim |
//! | `assignments` | Ties pods to starting claims, and unties them |
//! | `arrivals` | Notes the pods that come to the pools' nodes and leave them |
//! | `holds` | Keeps a new node shut for a moment |
//! | `buffers` | Brings a buffer's units up to date |
//! | `bookings` | Keeps the room of a ProvisioningRequest |
//! | `corrections` | Learns from real nodes |
//! | `claims` | Deletes a claim, and notes what that says of its pool |
//! | `notices` | Acts on the cloud's word that an instance is doomed |
//! | `instances` | Follows or terminates an instance |
//! | `protections`, `timings` | Reports on pods' protections, and on how long things took |

pub mod arrivals;
pub mod assignments;
pub mod bookings;
pub mod buffers;
pub mod catalogs;
pub mod claims;
pub mod corrections;
pub mod drafts;
pub mod holds;
pub mod instances;
pub mod notices;
pub mod observe;
pub mod protections;
pub mod timings;
pub mod writes;
