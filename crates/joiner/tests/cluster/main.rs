//! Tests on a real control plane.

mod controller;
mod differential;
mod end_to_end;
mod failover;
mod install;
mod plane;
