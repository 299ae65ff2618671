//! Tracks what planned nodes may still take of each pool's limits, of the cluster's caps, and of reservations and
//! commitments.
//!
//! The `Problem` holds the amounts at the start. A `Layout` has its own copy, and charges it as bins open and change
//! size.

use joiner_model::{Snapshot, limits};

use crate::space::{Vector, add};

/// A part of a reservation or a commitment.
#[derive(Clone, Copy, PartialEq)]
pub struct Stock {
    /// An index into the snapshot's reservations, followed by its commitments.
    pub index: usize,
    pub amount: i64,
}

#[derive(Clone)]
pub struct Headroom {
    /// For each pool, what is left of each of its limits, in the order of `Pool::headroom`.
    pub by_pool: Vec<Vector>,
    /// How many of each pool's first limits are the cluster's caps.
    cap_count: usize,
    /// What is left of each reservation and commitment, indexed by [`Stock::index`].
    pub stocks: Vec<i64>,
}

impl Headroom {
    pub fn new(snapshot: &Snapshot) -> Self {
        let pools = &snapshot.pools;
        let committed = snapshot.commitments.iter().map(|commitment| commitment.quantity);
        Self {
            by_pool: pools.iter().map(|pool| pool.headroom.iter().map(|(_, left)| *left).collect()).collect(),
            cap_count: pools
                .first()
                .map_or(0, |pool| pool.headroom.iter().filter(|(name, _)| limits::is_cap(name)).count()),
            stocks: snapshot.reservations.values().copied().chain(committed).collect(),
        }
    }

    /// Charges a node to its pool's limits and to the caps; a negative `times` refunds it. A node whose pool is not in
    /// the snapshot still counts against the caps.
    pub fn take(&mut self, pool: Option<usize>, charge: &[i64], times: i64) {
        let of_caps = &charge[..self.cap_count.min(charge.len())];
        for (index, headroom) in self.by_pool.iter_mut().enumerate() {
            add(headroom, if Some(index) == pool { charge } else { of_caps }, -times);
        }
    }

    pub fn take_stock(&mut self, stock: Option<Stock>, times: i64) {
        if let Some(stock) = stock {
            self.stocks[stock.index] -= stock.amount * times;
        }
    }

    /// Whether `stock` is available, counting the `freed` stock that the node would give up for it.
    pub fn has(&self, stock: Option<Stock>, freed: Option<Stock>) -> bool {
        stock.is_none_or(|stock| {
            let freed = freed.filter(|freed| freed.index == stock.index).map_or(0, |freed| freed.amount);
            stock.amount <= self.stocks[stock.index] + freed
        })
    }
}
