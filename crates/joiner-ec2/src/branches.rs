//! Tells `capacity` how many pods with security groups of their own a type can run. No API gives that number, so it
//! comes from a table.

use crate::TypeFacts;

const TABLE: &str = include_str!("../data/branch-interfaces.txt");

fn of_size(row: &str, size: &str) -> Option<i64> {
    row.split(' ').find_map(|cell| cell.strip_prefix(size)?.strip_prefix('=')?.parse().ok())
}

/// A type that is newer than the table gets the least of any type of its size that has some.
pub fn branch_interfaces(facts: &TypeFacts) -> i64 {
    let Some((family, size)) = facts.name.split_once('.') else { return 0 };
    let own_row = TABLE.lines().find_map(|row| row.strip_prefix(family)?.strip_prefix(' '));
    let is_burstable = family.starts_with('t') && !family.starts_with("trn");
    let may_trunk = facts.hypervisor != "xen" && !is_burstable;
    let estimate = || TABLE.lines().filter_map(|row| of_size(row, size)).filter(|count| may_trunk && *count > 0).min();
    own_row.and_then(|row| of_size(row, size)).or_else(estimate).unwrap_or(0)
}
