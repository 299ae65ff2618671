//! What planned nodes may still take: of each pool's limits, of the cluster's caps, and of reservations and commitments.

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
    /// By pool and limit.
    pub by_pool: Vec<Vector>,
    /// How many of each pool's first limits are the cluster's caps.
    cap_count: usize,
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

    /// With `times` negative, gives back. A node whose pool cannot launch still counts against the caps.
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

    /// `freed` is what the node gives up for it.
    pub fn has(&self, stock: Option<Stock>, freed: Option<Stock>) -> bool {
        stock.is_none_or(|stock| {
            let freed = freed.filter(|freed| freed.index == stock.index).map_or(0, |freed| freed.amount);
            stock.amount <= self.stocks[stock.index] + freed
        })
    }
}
